// Numbers as text, and text as elements. Names come from the model, so they only ever become text nodes.

const digits = (x) => (x >= 1000 ? Math.round(x).toLocaleString("en") : x.toPrecision(3).replace("1.00e+3", "1,000"));
const briefly = (x) => String(Number(x.toPrecision(3)));

function inUnits(x, units, write) {
  if (x === 0) return "0";
  const power = Math.max(0, Math.min(units.length - 1, Math.floor(Math.log10(x) / 3)));
  return `${write(x / 1000 ** power)} ${units[power]}`;
}

const asTime = (microseconds, write = digits) => inUnits(microseconds, ["µs", "ms", "s"], write);
const asBytes = (bytes) => inUnits(bytes, ["B", "kB", "MB", "GB", "TB"], briefly);
const asFlop = (count) => inUnits(count, ["FLOP", "kFLOP", "MFLOP", "GFLOP", "TFLOP", "PFLOP"], briefly);
const asShare = (part, whole) => (whole > 0 ? `${Math.round((100 * part) / whole)}%` : "–");
const asSpec = ({ dtype, shape }) => `${dtype}\u00a0${shape.join("×") || "scalar"}`;

/** Spells out control characters, and those that would turn the text around them backwards. */
const printable = (name) =>
  name.replace(/[\p{Cc}\p{Bidi_Control}]/gu, (character) => {
    const code = character.charCodeAt(0).toString(16).padStart(2, "0");
    return `\\${code.length > 2 ? "u" : "x"}${code}`;
  });

function filled(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}

const html = (tag, attributes = {}, ...children) => filled(document.createElement(tag), attributes, children);
const svg = (tag, attributes = {}, ...children) =>
  filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
const byId = (id) => document.getElementById(id);
