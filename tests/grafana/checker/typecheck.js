// Checks dashboards against @grafana/schema and Grafana's list of units.
// Reads {name: dashboard} as JSON, and prints {name: [complaint]}.
require("./environment");
const fs = require("node:fs");
const path = require("node:path");
const { getValueFormatterIndex } = require("@grafana/data");
const set = require("lodash/set");
const ts = require("typescript");

const PANEL_TYPES = { barchart: "BarChart", stat: "Stat", table: "Table", trend: "Trend", xychart: "XYChart" };

// JSON spells an enum as its value, and leaves out the options that keep their default.
const PRELUDE = `
import type * as schema from "@grafana/schema";
${Object.entries(PANEL_TYPES)
  .map(([id, name]) => `import type * as ${id} from "@grafana/schema/dist/esm/raw/composable/${id}/panelcfg/x/${name}PanelCfg_types.gen";`)
  .join("\n")}
type Json<T> = T extends string ? \`\${T}\`
  : T extends number ? (\`\${T}\` extends \`\${infer N extends number}\` ? N : never)
  : T extends object ? { [K in keyof T]: Json<T[K]> }
  : T;
type Sparse<T> = T extends object ? { [K in keyof T]?: Sparse<T[K]> } : T;
`;

const panelsOf = (dashboard) => dashboard.panels.flatMap((entry) => entry.panels ?? [entry]);

/** A panel's defaults, and each of its overrides in the same shape. */
function fieldConfigsOf({ fieldConfig: { defaults, overrides } }) {
  const nest = ({ properties }) => properties.reduce((all, { id, value }) => set(all, id, value), {});
  return [defaults, ...overrides.map(nest)];
}

function toTypeScript(dashboard) {
  const claims = [[dashboard, "Json<schema.Dashboard>"]];
  for (const panel of panelsOf(dashboard)) {
    claims.push([panel.options, `Sparse<Json<${panel.type}.Options>>`]);
    for (const { custom, ...standard } of fieldConfigsOf(panel)) {
      claims.push([standard, "Json<schema.FieldConfig>"]);
      if (custom) {
        claims.push([custom, `Sparse<Json<${panel.type}.FieldConfig>>`]);
      }
    }
  }
  const statements = claims.map(([value, type]) => `(${JSON.stringify(value)}) satisfies ${type};`);
  return PRELUDE + [...new Set(statements)].join("\n");
}

function unknownUnits(dashboard) {
  const units = panelsOf(dashboard).flatMap(fieldConfigsOf).map(({ unit }) => unit);
  return units.filter((unit) => unit && !getValueFormatterIndex()[unit]).map((unit) => `unknown unit "${unit}"`);
}

function check(dashboards) {
  const fileOf = (name) => path.join(__dirname, `${name}.ts`);
  const sources = new Map(Object.entries(dashboards).map(([name, board]) => [fileOf(name), toTypeScript(board)]));
  const options = { strict: true, skipLibCheck: true, types: [], lib: ["lib.es2022.d.ts"], module: ts.ModuleKind.Preserve };
  const host = ts.createCompilerHost(options);
  host.readFile = (file) => sources.get(file) ?? ts.sys.readFile(file);
  const program = ts.createProgram([...sources.keys()], options, host);
  const complaints = Object.entries(dashboards).map(([name, board]) => {
    const diagnostics = ts.getPreEmitDiagnostics(program, program.getSourceFile(fileOf(name)));
    const messages = diagnostics.map(({ messageText }) => ts.flattenDiagnosticMessageText(messageText, "\n"));
    return [name, [...messages, ...unknownUnits(board)]];
  });
  return Object.fromEntries(complaints);
}

process.stdout.write(JSON.stringify(check(JSON.parse(fs.readFileSync(0, "utf8")))));
