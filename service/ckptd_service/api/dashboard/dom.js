// Builds elements. Strings only ever become text nodes, so users' markup can't be anything else.

export const byId = (id) => document.getElementById(id);

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (value !== undefined && value !== null && value !== false) element.setAttribute(name, value);
  }
  for (const child of children.flat(Infinity)) if (child || child === 0) element.append(child);
  return element;
}

export const html = (name, attributes, ...children) => fill(document.createElement(name), attributes, children);
export const svg = (name, attributes, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", name), attributes, children);

function copyAttributes(old, node) {
  // Whether it is open is the reader's choice.
  for (const name of old.getAttributeNames()) if (!node.hasAttribute(name) && name !== "open") old.removeAttribute(name);
  for (const { name, value } of node.attributes) if (old.getAttribute(name) !== value) old.setAttribute(name, value);
}

// Changes only what differs, so that selections, tooltips and scrolling outlast a refresh.
function patch(parent, wanted) {
  const current = [...parent.childNodes];
  wanted.forEach((node, at) => {
    const old = current[at];
    if (!old) parent.append(node);
    else if (old.isEqualNode(node)) return;
    else if (old.nodeName !== node.nodeName || old.nodeType !== Node.ELEMENT_NODE) old.replaceWith(node);
    else {
      copyAttributes(old, node);
      patch(old, [...node.childNodes]);
    }
  });
  current.slice(wanted.length).forEach((node) => node.remove());
}

const identity = (element) => `${element.nodeName} ${element.dataset.action} ${element.dataset.value}`;

// The focus follows what it was on, such as a row that a new checkpoint has pushed down. If that has gone, it stays near.
export function keepFocus(part, focused) {
  const same = [...part.querySelectorAll("[data-action], summary, [tabindex]")].find((other) => identity(other) === focused);
  (same ?? part.closest("[tabindex]")).focus({ preventScroll: true });
}

export const focusIn = (part) => part !== document.activeElement && part.contains(document.activeElement) && identity(document.activeElement);

export function show(id, ...children) {
  const part = byId(id), focused = focusIn(part);
  patch(part, [...html("div", {}, children).childNodes]);
  if (focused && focusIn(part) !== focused) keepFocus(part, focused);
}

// Elements are reused, so none has a listener of its own. `handle` is given the value of what was clicked.
export function onAction(name, handle) {
  document.addEventListener("click", ({ target }) => {
    const source = target.closest?.(`[data-action=${name}]`);
    if (source) handle(source.dataset.value);
  });
}

export const acting = (action, value) => ({ "data-action": action, "data-value": value });
export const button = (action, value, kind, ...children) => html("button", { type: "button", class: kind, ...acting(action, value) }, children);
export const banner = (tone, ...children) => html("p", { class: `banner ${tone}` }, children);
export const pill = (tone, text) => html("span", { class: `pill ${tone}` }, text);
export const note = (...children) => html("p", { class: "muted" }, children);

export function fact(name, title, figure, tone, ...details) {
  return html("div", { "data-fact": name }, html("h2", {}, title), html("p", { class: `figure ${tone}` }, figure), details);
}

export function table(label, headings, rows) {
  const head = headings.map((heading) => (typeof heading === "string" ? html("th", {}, heading) : heading));
  const frame = { class: "scroll", tabindex: 0, role: "region", "aria-label": label };
  return html("div", frame, html("table", {}, html("thead", {}, html("tr", {}, head)), html("tbody", {}, rows)));
}

export const cell = (...children) => html("td", {}, children);
export const longCell = (...children) => html("td", { class: "wraps" }, children);
