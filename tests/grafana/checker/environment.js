// Just enough of a browser for Grafana's libraries to load. Require this before any of them.
const { JSDOM } = require("jsdom");

const { window } = new JSDOM("", { url: "http://localhost:3000/", pretendToBeVisual: true });

class IdleObserver {
  observe() {}
  unobserve() {}
  disconnect() {}
}

Object.assign(window, {
  matchMedia: () => ({ matches: false, addEventListener() {}, removeEventListener() {} }),
  grafanaBootData: { settings: {}, user: {}, navTree: [], assets: {} },
  ResizeObserver: IdleObserver,
  IntersectionObserver: IdleObserver,
});
window.HTMLCanvasElement.prototype.getContext = () => ({});

// Node has events of its own, which jsdom refuses to dispatch.
const replaced = ["window", "navigator", "localStorage", "Event", "CustomEvent"];
for (const name of Object.getOwnPropertyNames(window)) {
  if (replaced.includes(name) || !(name in globalThis)) {
    Object.defineProperty(globalThis, name, { value: window[name], configurable: true, writable: true });
  }
}

require.extensions[".css"] = () => {};
