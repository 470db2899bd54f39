// Lays a dashboard out in a browser with @grafana/scenes, with every row open.
require("@fontsource/inter/latin-400.css");
require("@fontsource/inter/latin-500.css");
require("@fontsource/roboto-mono/latin-400.css");
require("uplot/dist/uPlot.min.css");
const data = require("@grafana/data");
const runtime = require("@grafana/runtime");
const scenes = require("@grafana/scenes");
const ui = require("@grafana/ui");
const { createRoot } = require("react-dom/client");
const { DRAWINGS } = require("./drawing");
const { panelPlugin } = require("./registries");
const { openScene } = require("./variables");

const theme = data.createTheme();
const plugins = Object.fromEntries(DRAWINGS.map(([type, drawing]) => [type, panelPlugin(type, drawing)]));
runtime.config.theme2 = theme;
runtime.setAppEvents(new data.EventBusSrv());
runtime.setPluginImportUtils({ importPanelPlugin: async (id) => plugins[id], getPanelPluginFromCache: (id) => plugins[id] });

function place({ gridPos: { x, y, w, h }, type, datasource, targets, transformations, panels, ...panel }, scene) {
  if (type === "row") {
    const title = panel.title;
    return new scenes.SceneGridRow({ y, title, children: panels.map((inner) => place(inner, scene)) });
  }
  const timeRange = scenes.sceneGraph.getTimeRange(scene).state.value;
  const answer = new scenes.SceneDataNode({ data: { state: "Loading", series: [], timeRange } });
  runtime
    .getDataSourceSrv()
    .get(datasource)
    .then((source) => source.frames(targets))
    .then((series) => answer.setState({ data: { state: "Done", series, timeRange } }));
  const $data = new scenes.SceneDataTransformer({ $data: answer, transformations });
  return new scenes.SceneGridItem({ x, y, width: w, height: h, body: new scenes.VizPanel({ ...panel, pluginId: type, $data }) });
}

let root;

/** Replaces what is on the page. `query` sets the variables, as in a dashboard's address. */
window.draw = async (dashboard, query, datasources) => {
  root?.unmount();
  // Tables measure their text once, so the fonts must be there first.
  await Promise.all([...document.fonts].map((font) => font.load()));
  const scene = await openScene(dashboard, new URLSearchParams(query), datasources);
  scene.setState({
    controls: [new scenes.VariableValueSelectors({})],
    body: new scenes.SceneGridLayout({ children: dashboard.panels.map((panel) => place(panel, scene)) }),
  });
  const panels = scenes.sceneGraph.findAllObjects(scene, (object) => object instanceof scenes.VizPanel);
  window.isDrawn = () => panels.every(({ state }) => state.$data.state.data?.state === "Done");
  root = createRoot(document.querySelector("main"));
  root.render(
    <data.ThemeContext.Provider value={theme}>
      <ui.GlobalStyles />
      <ui.Box display="flex" justifyContent="space-between" alignItems="center" marginBottom={1}>
        <ui.Text variant="h4">{dashboard.title}</ui.Text>
        <ui.Stack>
          {dashboard.links.map(({ title }) => (
            <ui.Button key={title} variant="secondary" fill="outline">{title}</ui.Button>
          ))}
        </ui.Stack>
      </ui.Box>
      <scene.Component model={scene} />
    </data.ThemeContext.Provider>,
  );
};
