// Builds elements. Strings only ever become text nodes, so users' markup can't be anything else.

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (value !== undefined && value !== null && value !== false) element.setAttribute(name, value);
  }
  element.append(...present(children));
  return element;
}

const present = (children) => children.flat(Infinity).filter((child) => child || child === 0);

export const html = (name, attributes, ...children) => fill(document.createElement(name), attributes, children);
export const svg = (name, attributes, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", name), attributes, children);

// Changes only what differs, so that focus, selections, tooltips and scrolling outlast a refresh.
function patch(parent, wanted) {
  const current = [...parent.childNodes];
  wanted.forEach((node, at) => {
    const old = current[at];
    if (old?.open && node.nodeName === "DETAILS") node.open = true;
    if (!old) parent.append(node);
    else if (!old.cloneNode().isEqualNode(node.cloneNode())) old.replaceWith(node);
    else if (!old.isEqualNode(node)) patch(old, [...node.childNodes]);
  });
  current.slice(wanted.length).forEach((node) => node.remove());
}

export function show(id, ...children) {
  patch(document.getElementById(id), [...html("div", {}, children).childNodes]);
}

export const banner = (tone, ...children) => html("p", { class: `banner ${tone}` }, children);
export const pill = (tone, text) => html("span", { class: `pill ${tone}` }, text);
export const note = (...children) => html("p", { class: "muted" }, children);

export function fact(name, title, figure, tone, ...details) {
  return html("div", { "data-fact": name }, html("h2", {}, title), html("p", { class: `figure ${tone}` }, figure), details);
}

export function table(headings, rows) {
  const head = html("thead", {}, html("tr", {}, headings.map((heading) => html("th", {}, heading))));
  return html("div", { class: "scroll", tabindex: 0 }, html("table", {}, head, html("tbody", {}, rows)));
}

export const cell = (...children) => html("td", {}, children);
export const longCell = (...children) => html("td", { class: "wraps" }, children);
