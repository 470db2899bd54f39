// One panel: its queries, then Grafana's own transformations, field overrides and data links.
const data = require("@grafana/data");
const { getDataSourceSrv } = require("@grafana/runtime");
const { lastValueFrom } = require("rxjs");
const { panelPlugin } = require("./registries");
const { interpolateStrictly } = require("./variables");

const theme = data.createTheme();

const FIELDS_READ_BY = {
  calculateField: () => [],
  convertFieldType: ({ conversions }) => conversions.map(({ targetField }) => targetField),
  filterByValue: ({ filters }) => filters.map(({ fieldName }) => fieldName),
  groupBy: ({ fields }) => Object.keys(fields),
  groupingToMatrix: ({ rowField, columnField, valueField }) => [rowField, columnField, valueField],
  merge: () => [],
  organize: ({ includeByName, renameByName }) => Object.keys({ ...includeByName, ...renameByName }),
  sortBy: ({ sort }) => sort.map(({ field }) => field),
};

/** The fields that a panel's options, overrides and links name. A colour may go unused. */
function fieldsShownBy({ options, fieldConfig }) {
  const styled = fieldConfig.overrides
    .filter(({ properties }) => properties.some(({ id }) => id !== "color"))
    .map(({ matcher }) => matcher);
  const plotted = (options.series ?? []).flatMap(Object.values).map(({ matcher }) => matcher);
  const linked = JSON.stringify(fieldConfig).matchAll(/__data\.fields(?:\[\\"(.+?)\\"\]|\.(\w+))/g);
  return [
    ...[...styled, ...plotted].filter(({ id }) => id === "byName").map(({ options }) => options),
    ...[...linked].map(([, quoted, bare]) => quoted ?? bare),
    ...(options.xField ? [options.xField] : []),
  ];
}

/** Grafana passes over a missing field in silence. An answer with no rows has none to miss. */
function missingFields(names, frames) {
  if (frames.every(({ length }) => length === 0)) {
    return [];
  }
  const fields = frames.flatMap((frame) => frame.fields);
  const present = fields.flatMap(({ name, config }) => [name, config.displayName]);
  return names.filter((name) => !present.includes(name));
}

function describeField(field) {
  const shown = field.values.map((value) => field.display(value));
  return {
    name: field.name.includes("\\") ? field.config.displayName : field.name,
    type: field.type,
    values: field.values.map((value) => value ?? null),
    texts: shown.map(data.formattedValueToString),
    colours: shown.map(({ color }) => color),
    links: field.values.map((_, row) => field.getLinks({ valueRowIndex: row })[0]?.href ?? null),
  };
}

async function renderPanel(panel, scene) {
  const replaceVariables = (...request) => interpolateStrictly(scene, ...request);
  const source = await getDataSourceSrv().get(panel.datasource);
  let frames = await source.frames(panel.targets);
  const emptyQueries = frames.filter(({ length }) => length === 0).map(({ refId }) => refId);
  const missing = [];

  for (const transformation of JSON.parse(replaceVariables(JSON.stringify(panel.transformations)))) {
    // Grafana would skip it without a word.
    if (!data.standardTransformersRegistry.getIfExists(transformation.id)) {
      throw new Error(`unknown transformation "${transformation.id}"`);
    }
    missing.push(...missingFields(FIELDS_READ_BY[transformation.id](transformation.options), frames));
    frames = await lastValueFrom(data.transformDataFrame([transformation], frames));
  }
  missing.push(...missingFields(fieldsShownBy(panel), frames));

  const { fieldConfig } = panel;
  const { fieldConfigRegistry } = panelPlugin(panel.type);
  const unknownOptions = fieldConfig.overrides
    .flatMap(({ properties }) => properties.map(({ id }) => id))
    .filter((id) => !fieldConfigRegistry.getIfExists(id));
  const styled = data.applyFieldOverrides({
    data: frames,
    fieldConfig,
    fieldConfigRegistry,
    replaceVariables,
    theme,
  });
  return {
    frames: styled.map(({ fields }) => fields.map(describeField)),
    missingFields: [...new Set(missing)],
    unknownOptions: [...new Set(unknownOptions)],
    emptyQueries,
  };
}

module.exports = { renderPanel };
