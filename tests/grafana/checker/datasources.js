// Stand-ins for Grafana's Prometheus and Infinity plugins, which are not to be had as libraries.
// They send a panel's query to the real server and shape the answer as the plugin does.
const { createDataFrame } = require("@grafana/data");
const { sceneGraph } = require("@grafana/scenes");

async function getJson(base, path, parameters) {
  const response = await fetch(`${base}${path}?${new URLSearchParams(parameters)}`);
  const body = await response.text();
  if (!response.ok) {
    throw new Error(`${path} answered ${response.status}: ${body}`);
  }
  return JSON.parse(body);
}

class PrometheusPlugin {
  constructor(url, scene) {
    Object.assign(this, { url, scene });
  }

  interpolate(query) {
    const { from, to } = sceneGraph.getTimeRange(this.scene).state.value;
    const range = { __range: { value: `${Math.round((to - from) / 1000)}s` } };
    // As the plugin does by default, which is wrong for both kinds of quote within double quotes.
    const escape = (value) => String(value).replaceAll("\\", "\\\\").replaceAll("'", "\\\\'");
    return sceneGraph.interpolate(this.scene, query, range, escape);
  }

  async instant(query, time = Date.now()) {
    const answer = await getJson(this.url, "/api/v1/query", { query, time: time / 1000 });
    return answer.data.result;
  }

  /** One table a query: the time, a text field for each label, and the value. */
  async frames(targets) {
    const time = Date.now();
    const tables = targets.map(async ({ refId, expr, instant, format }) => {
      if (!instant || format !== "table") {
        throw new Error(`query ${refId} is not an instant query in table format`);
      }
      const series = await this.instant(this.interpolate(expr), time);
      const labels = [...new Set(series.flatMap(({ metric }) => Object.keys(metric).sort()))];
      const field = (name, type, read) => ({ name, type, values: series.map(read) });
      const valueName = targets.length > 1 ? `Value #${refId}` : "Value";
      const fields = [
        field("Time", "time", () => time),
        ...labels.map((label) => field(label, "string", ({ metric }) => metric[label] ?? "")),
        field(valueName, "number", ({ value }) => Number(value[1])),
      ];
      return createDataFrame({ refId, fields });
    });
    return Promise.all(tables);
  }

  /** The options of a query variable. */
  async metricFindQuery(template) {
    const query = this.interpolate(template);
    const [, selector, label] = query.match(/^label_values\((.+), (\w+)\)$/) ?? [];
    if (label) {
      const path = `/api/v1/label/${label}/values`;
      const { data } = await getJson(this.url, path, { "match[]": selector });
      return data.map((text) => ({ text }));
    }
    const series = await this.instant(query.match(/^query_result\((.+)\)$/)[1]);
    return series.map(({ metric, value: [time, value] }) => {
      const labels = Object.entries(metric).map(([name, text]) => `${name}="${text}"`);
      return { text: `{${labels.join(", ")}} ${value} ${time * 1000}` };
    });
  }
}

class InfinityPlugin {
  constructor(url, scene) {
    Object.assign(this, { url, scene });
  }

  /** Columns come in alphabetical order, and no rows give a frame without fields. */
  frames(targets) {
    const tables = targets.map(async ({ refId, url, url_options, root_selector, columns }) => {
      const parameters = url_options.params.map(({ key, value }) => [
        key,
        sceneGraph.interpolate(this.scene, value, {}, "glob"),
      ]);
      const [path, query] = sceneGraph.interpolate(this.scene, url, {}, "glob").split("?");
      const answer = await getJson(this.url, path, [...new URLSearchParams(query), ...parameters]);
      if (answer.ignored) {
        throw new Error(`${path} has no parameter ${answer.ignored}`);
      }
      const rows = answer[root_selector];
      const fields = columns
        .toSorted((a, b) => (a.text < b.text ? -1 : 1))
        .map((column) => ({
          name: column.text,
          type: column.type,
          values: rows.map((row) => readCell(row, column, url)),
        }));
      return createDataFrame({ refId, name: refId, fields: rows.length ? fields : [] });
    });
    return Promise.all(tables);
  }
}

/** Stricter than the plugin, which shows a misspelt or mistyped column as empty. */
function readCell(row, { selector, type }, url) {
  let value = row;
  for (const key of selector.split(".")) {
    if (!(key in value)) {
      throw new Error(`${url} has no column "${selector}"`);
    }
    value = value[key];
    if (value === null) {
      return null;
    }
  }
  const cell = typeof value === "object" ? JSON.stringify(value) : value;
  if (typeof cell !== type) {
    throw new Error(`${url} gives ${JSON.stringify(value)} for the ${type} column "${selector}"`);
  }
  return cell;
}

const PLUGINS = { prometheus: PrometheusPlugin, "yesoreyeram-infinity-datasource": InfinityPlugin };

/** Grafana's data source service, over a list of {name, uid, type, url}. */
function dataSourceService(installed, scene) {
  return {
    getList: ({ pluginId }) => installed.filter(({ type }) => type === pluginId),
    async get(reference) {
      const uid = sceneGraph.interpolate(scene, reference.uid);
      const found = installed.find((source) => source.uid === uid && source.type === reference.type);
      if (!found) {
        throw new Error(`no data source for ${reference.uid}`);
      }
      return new PLUGINS[found.type](found.url, scene);
    },
  };
}

module.exports = { dataSourceService };
