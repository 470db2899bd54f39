// Opens dashboards as Grafana would, short of drawing them.
// Reads one {dashboard, url, datasources} a line, and answers each with one line of JSON.
require("./environment");
const readline = require("node:readline");
const { textUtil } = require("@grafana/data");
const { renderPanel } = require("./panel");
const { openScene, interpolateStrictly } = require("./variables");

console.log = console.error;

async function render({ dashboard, url, datasources }) {
  const parameters = new URL(url, window.location.href).searchParams;
  const scene = await openScene(dashboard, parameters, datasources);
  const panels = {};
  for (const panel of dashboard.panels.flatMap((entry) => entry.panels ?? [entry])) {
    const failed = ({ message }) => ({ error: message, frames: [] });
    panels[panel.title] = await renderPanel(panel, scene).catch(failed);
  }
  const variables = scene.state.$variables.state.variables.map(({ state }) => [
    state.name,
    { value: state.value, options: state.options?.map(({ value }) => value) },
  ]);
  const links = dashboard.links.map(({ title, url }) => [
    title,
    textUtil.sanitizeUrl(interpolateStrictly(scene, url)),
  ]);
  return { variables: Object.fromEntries(variables), links: Object.fromEntries(links), panels };
}

async function main() {
  for await (const line of readline.createInterface({ input: process.stdin })) {
    const answer = await render(JSON.parse(line)).catch(({ stack }) => ({ error: stack }));
    process.stdout.write(`${JSON.stringify(answer)}\n`);
  }
  process.exit();
}

main();
