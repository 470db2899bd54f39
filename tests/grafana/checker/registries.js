// What Grafana's application registers at startup, and its libraries leave empty.
const data = require("@grafana/data");
// Of the options that each panel type registers in Grafana's source, those that we may want.
const CUSTOM_OPTIONS = require("./field-options.json");

data.standardTransformersRegistry.setInit(() =>
  [...new Set(Object.values(data.standardTransformers))].map((transformer) => ({
    ...transformer,
    transformation: async () => transformer,
  })),
);

const option = (id, process = data.identityOverrideProcessor) => ({
  id,
  path: id,
  name: id,
  process,
  shouldApply: () => true,
});
data.standardFieldConfigEditorRegistry.setInit(() => [
  option("displayName", data.displayNameOverrideProcessor),
  option("unit", data.stringOverrideProcessor),
  option("noValue", data.stringOverrideProcessor),
  option("decimals", data.numberOverrideProcessor),
  option("min", data.numberOverrideProcessor),
  option("max", data.numberOverrideProcessor),
  option("color"),
  option("thresholds", data.thresholdsOverrideProcessor),
  option("mappings", data.valueMappingsOverrideProcessor),
  option("links", data.dataLinksOverrideProcessor),
]);

/** A panel type with its field options. As in Grafana, an override of any other is dropped. */
function panelPlugin(type, component = null) {
  const plugin = new data.PanelPlugin(component).useFieldConfig({
    useCustomConfig: (builder) => CUSTOM_OPTIONS[type].forEach((id) => builder.addCustomEditor(option(id))),
  });
  plugin.meta = { id: type, info: { version: "13.2.3" } };
  return plugin;
}

module.exports = { panelPlugin };
