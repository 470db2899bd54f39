// Keeps a page current: fetches it again and changes only what differs, so that the scroll
// position, typed text and open details stay as they are. Every page works without this script.
"use strict";

const LEAST_PAUSE_MS = 5000;
// A page that is costly to make is asked for less often.
const PAUSE_PER_FETCH_TIME = 10;
const TIMEOUT_MS = 20000;
// A search is too costly to repeat. Its page names a lighter one, which has the same heading.
const TITLE_FROM = document.currentScript.dataset.titleFrom;

function sameKind(shown, fresh) {
  return shown.nodeName === fresh.nodeName && shown.id === fresh.id;
}

function update(shown, fresh) {
  if (shown.isEqualNode(fresh)) return;
  if (shown.nodeType !== Node.ELEMENT_NODE) {
    shown.nodeValue = fresh.nodeValue;
    return;
  }
  if (shown.matches("input, select") && (shown === document.activeElement || shown.edited)) return;
  for (const name of new Set([...shown.getAttributeNames(), ...fresh.getAttributeNames()])) {
    const value = fresh.getAttribute(name);
    if (name === "open" || value === shown.getAttribute(name)) continue;
    if (value === null) shown.removeAttribute(name);
    else shown.setAttribute(name, value);
  }
  updateChildren(shown, fresh);
}

// An element with an id is kept wherever it moves. The browser anchors the scroll position to
// such elements when a banner or a row appears above them.
function updateChildren(shown, fresh) {
  const freshIds = new Set([...fresh.children].map((child) => child.id));
  const kept = new Map();
  for (const child of [...shown.children]) {
    if (child.id && freshIds.has(child.id)) kept.set(child.id, child);
    else if (child.id) child.remove();
  }
  let next = shown.firstChild;
  for (const wanted of [...fresh.childNodes]) {
    const match = kept.get(wanted.id) ?? (next && sameKind(next, wanted) ? next : null);
    if (!match) {
      shown.insertBefore(wanted, next);
      continue;
    }
    // Moving the match itself would take the focus from it.
    while (next !== match && !next.id) {
      const stale = next;
      next = next.nextSibling;
      stale.remove();
    }
    if (next === match) next = next.nextSibling;
    else shown.insertBefore(match, next);
    kept.delete(wanted.id);
    update(match, wanted);
  }
  while (next) {
    const stale = next;
    next = next.nextSibling;
    stale.remove();
  }
}

async function refresh() {
  try {
    // Browsers refuse to fetch an address with a password in it, which the origin leaves out.
    const address = location.origin + (TITLE_FROM ?? location.pathname + location.search);
    const response = await fetch(address, { signal: AbortSignal.timeout(TIMEOUT_MS) });
    if (!response.ok) throw new Error(`status ${response.status}`);
    const fresh = new DOMParser().parseFromString(await response.text(), "text/html");
    if (TITLE_FROM) {
      update(document.querySelector("h1"), fresh.querySelector("h1"));
    } else {
      document.title = fresh.title;
      update(document.body, fresh.body);
    }
    document.documentElement.classList.remove("stale");
  } catch {
    document.documentElement.classList.add("stale");
  }
}

let timer = setTimeout(refreshAndRepeat, LEAST_PAUSE_MS);

async function refreshAndRepeat() {
  clearTimeout(timer);
  timer = null;
  const started = performance.now();
  await refresh();
  const pause = Math.max(LEAST_PAUSE_MS, PAUSE_PER_FETCH_TIME * (performance.now() - started));
  timer = setTimeout(refreshAndRepeat, Math.min(pause, 60000));
}

// Browsers slow or stop the timers of a hidden tab, and a phone's when it sleeps.
document.addEventListener("visibilitychange", () => {
  if (!document.hidden && timer !== null) refreshAndRepeat();
});
document.addEventListener("input", (event) => (event.target.edited = true));
document.documentElement.classList.toggle("live", !TITLE_FROM);
