// A dashboard's variables, resolved by @grafana/scenes from the address that opened it.
const { setDataSourceSrv } = require("@grafana/runtime");
const scenes = require("@grafana/scenes");
const { lastValueFrom } = require("rxjs");
const { dataSourceService } = require("./datasources");

function createVariable({ type, name, label, hide, query, regex, sort, multi, datasource, current }) {
  // Scenes has no controls menu. Grafana puts the variables with hide = 3 there.
  const state = { name, label, hide: Math.min(hide ?? 0, 2), value: current?.value ?? "", text: current?.text ?? "" };
  switch (type) {
    case "datasource":
      return new scenes.DataSourceVariable({ ...state, pluginId: query, regex });
    case "query":
      return new scenes.QueryVariable({ ...state, query, regex, sort, datasource, isMulti: multi });
    case "custom":
      return new scenes.CustomVariable({ ...state, query });
    case "textbox":
      return new scenes.TextBoxVariable(state);
    default:
      throw new Error(`unknown variable type "${type}"`);
  }
}

/** The scene that holds the variables. It also becomes the one that data sources read from. */
async function openScene(dashboard, parameters, installed) {
  const variables = dashboard.templating.list.map(createVariable);
  const scene = new scenes.EmbeddedScene({
    $timeRange: new scenes.SceneTimeRange({ ...dashboard.time, ...pick(parameters, "from", "to") }),
    $variables: new scenes.SceneVariableSet({ variables }),
    body: new scenes.SceneCanvasText({ text: "" }),
  });
  setDataSourceSrv(dataSourceService(installed, scene));
  for (const variable of variables) {
    const key = `var-${variable.state.name}`;
    if (parameters.has(key)) {
      variable.urlSync.updateFromUrl({ [key]: variable.state.isMulti ? parameters.getAll(key) : parameters.get(key) });
    }
    if (variable.validateAndUpdate) {
      await lastValueFrom(variable.validateAndUpdate());
    }
  }
  return scene;
}

function pick(parameters, ...names) {
  return Object.fromEntries([...parameters].filter(([name]) => names.includes(name)));
}

/** Like Grafana's interpolation, but an unknown variable is an error. */
function interpolateStrictly(scene, template, scopedVars, format) {
  const uses = [];
  const text = scenes.sceneGraph.interpolate(scene, template, scopedVars, format, uses);
  const unknown = uses.find(({ found }) => !found);
  if (unknown) {
    throw new Error(`unknown variable ${unknown.match}`);
  }
  return text;
}

module.exports = { openScene, interpolateStrictly };
