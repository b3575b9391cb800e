// Every text reaches the page through `el`, as a text node, so nothing in a run is ever read as markup.
function el(name, ...children) {
  const [tag, ...classes] = name.split(".");
  const node = document.createElement(tag);
  node.classList.add(...classes);
  for (const child of children.flat(Infinity)) {
    if (child instanceof Node) node.append(child);
    else if (child !== null && child !== undefined && child !== false) node.append(asText(child));
  }
  return node;
}

const asText = (value) => (typeof value === "string" ? value : JSON.stringify(value));
const number = (value) => (value == null ? "–" : String(Number(Number(value).toPrecision(3))));
const signed = (value) => (value == null ? "unscored" : (value > 0 ? "+" : "") + number(value));
const percent = (value) => (value == null ? "–" : `${(100 * value).toFixed(1)}%`);
const cssValue = (name) => getComputedStyle(document.documentElement).getPropertyValue(name).trim();

// The first block holds the runs, and each of the others a chunk of episodes.
async function unpack(block) {
  const binary = atob(document.querySelectorAll("script.data")[block].textContent);
  const bytes = new Uint8Array(binary.length);
  for (let n = 0; n < binary.length; n++) bytes[n] = binary.charCodeAt(n);
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
}

function choice(label, options, onChange) {
  const select = el("select", options.map((text) => el("option", text)));
  select.setAttribute("aria-label", label);
  select.addEventListener("change", onChange);
  return select;
}
