// A minimal virtual DOM. Views describe elements with `h`, and `render` patches what differs, so
// focus, scroll, typed text and open details survive. Strings always become text, never markup.

const SVG = "http://www.w3.org/2000/svg";
const SVG_TAGS = new Set(["svg", "path", "circle", "text", "title"]);

const rendered = new WeakMap();

/** Describes an element: `h("td.number", { title }, ...children)`. A `key` lets it be reordered. */
export function h(selector, ...rest) {
  const [tag, ...classes] = selector.split(".");
  const hasProps = rest[0]?.constructor === Object && !rest[0].selector;
  const { key, ...props } = hasProps ? rest.shift() : {};
  props.class = [...classes, props.class].filter(Boolean).join(" ") || null;
  return { selector, tag, key, props, children: rest };
}

/** Children are elements from `h`, DOM nodes, strings, arrays of these, or nothing. */
export function render(parent, ...children) {
  const focused = document.activeElement;
  patchChildren(parent, children);
  if (focused?.isConnected && document.activeElement !== focused) {
    focused.focus({ preventScroll: true }); // Moving an element takes its focus away.
  }
}

function patchChildren(parent, children) {
  const reusable = byIdentity(parent.childNodes);
  const wanted = children.flat(Infinity).filter((child) => child || child === 0);
  const nodes = wanted.map((child) => {
    if (child instanceof Node) return child;
    if (!child.selector) return patchText(reusable.get("#text")?.shift(), String(child));
    return patchElement(reusable.get(`${child.selector} ${child.key}`)?.shift(), child);
  });
  const kept = new Set(nodes);
  for (const node of [...parent.childNodes]) if (!kept.has(node)) node.remove();
  let next = parent.firstChild;
  for (const node of nodes) {
    if (node === next) next = next.nextSibling;
    else parent.insertBefore(node, next);
  }
}

function byIdentity(nodes) {
  const groups = new Map();
  for (const node of nodes) {
    const previous = rendered.get(node);
    const identity = previous ? `${previous.selector} ${previous.key}` : node.nodeName;
    if (!groups.has(identity)) groups.set(identity, []);
    groups.get(identity).push(node);
  }
  return groups;
}

function patchText(node, text) {
  if (node && node.data !== text) node.data = text;
  return node ?? document.createTextNode(text);
}

function patchElement(node, { selector, tag, key, props, children }) {
  node ??= SVG_TAGS.has(tag) ? document.createElementNS(SVG, tag) : document.createElement(tag);
  const before = rendered.get(node)?.props ?? {};
  for (const name of Object.keys({ ...before, ...props })) {
    const value = props[name];
    if (value === before[name]) continue;
    if (name.startsWith("on")) node[name] = value ?? null;
    else if (name === "style")
      node.style.cssText = value ?? ""; // The Content-Security-Policy blocks the attribute.
    else if (value == null || value === false) node.removeAttribute(name);
    else node.setAttribute(name, value === true ? "" : value);
  }
  rendered.set(node, { selector, key, props });
  patchChildren(node, children);
  return node;
}
