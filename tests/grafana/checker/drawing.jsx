// Grafana's panels are not on npm, but the components that they draw with are. These wrap them.
const data = require("@grafana/data");
const ui = require("@grafana/ui");
const { TableNG } = require("@grafana/ui/unstable");

const centred = { display: "flex", height: "100%", alignItems: "center", justifyContent: "center" };

/** Without rows, a panel shows its "no value" text. */
const withRows = (Drawing) => (props) => {
  const [frame] = props.data.series;
  if (!frame?.length) {
    return <div style={{ ...centred, opacity: 0.65 }}>{props.fieldConfig.defaults.noValue ?? "No data"}</div>;
  }
  data.cacheFieldDisplayNames([frame]);
  return <Drawing {...props} frame={frame} theme={ui.useTheme2()} />;
};

const Table = ({ frame, options, width, height }) => (
  <TableNG data={frame} {...options} {...{ width, height }} enableVirtualization />
);

function Stat({ frame, options, theme, width, height, fieldConfig, replaceVariables }) {
  const { reduceOptions, colorMode } = options;
  const [{ display }] = data.getFieldDisplayValues({ data: [frame], reduceOptions, fieldConfig, replaceVariables, theme });
  return <ui.BigValue value={display} {...{ theme, width, height, colorMode }} textMode="value" />;
}

function Trend({ frame, options: { xField, legend }, width, height, timeRange }) {
  const fields = { x: (field) => [field.name, field.config.displayName].includes(xField), y: ({ type }) => type === "number" };
  return <ui.TimeSeries frames={[frame]} timeZone="utc" {...{ fields, legend, width, height, timeRange }} />;
}

/** Drawn as a trend without lines, with one series for each colour. */
function Scatter({ frame, options, ...rest }) {
  const axis = (name) => frame.fields.find((field) => field.name === options.series[0][name].matcher.options);
  const [x, y, colour] = ["x", "y", "color"].map(axis);
  const rows = [...x.values.keys()].sort((a, b) => x.values[a] - x.values[b]);
  const colours = colour.values.map((value) => colour.display(value).color);
  const series = [...new Set(colours)].map((fixedColor) => ({
    ...y,
    config: { color: { mode: "fixed", fixedColor }, custom: { ...y.config.custom, drawStyle: "points", pointSize: 8 } },
    values: rows.map((row) => (colours[row] === fixedColor ? y.values[row] : null)),
  }));
  const fields = [{ ...x, values: rows.map((row) => x.values[row]) }, ...series];
  return <Trend {...rest} frame={{ length: rows.length, fields }} options={{ ...options, xField: x.name }} />;
}

/** Horizontal stacked bars of shares. Only the legend is Grafana's. */
function Bars({ frame: { fields: [names, ...shares] }, theme, width, height }) {
  const colourOf = (field) => data.getFieldSeriesColor(field, theme).color;
  const items = shares.map((field) => ({ label: field.name, color: colourOf(field), yAxis: 1 }));
  const bar = (name, row) => (
    <div key={name} style={{ ...centred, flex: 1, minHeight: 0, paddingBottom: 6 }}>
      <div style={{ width: 120 }}>{name}</div>
      {shares.map((field) => (
        <div key={field.name} style={{ flex: field.values[row], height: "100%", background: colourOf(field) }} />
      ))}
    </div>
  );
  return (
    <div style={{ width, height, display: "flex", flexDirection: "column" }}>
      {names.values.map(bar)}
      <ui.VizLegend items={items} displayMode="list" placement="bottom" />
    </div>
  );
}

const byType = { table: Table, stat: Stat, trend: Trend, xychart: Scatter, barchart: Bars };
module.exports = { DRAWINGS: Object.entries(byType).map(([type, Drawing]) => [type, withRows(Drawing)]) };
