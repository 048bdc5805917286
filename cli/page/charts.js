// The three charts. Each mark names its step in data-step, which is all that page.js needs to link them.

const linear = (from, to, start, end) => (x) => start + ((x - from) / (to - from || 1)) * (end - start);
const logarithmic = (from, to, start, end) => (x) => linear(Math.log(from), Math.log(to), start, end)(Math.log(x));

/** About `count` round numbers, from 0 up to `most`. */
function roundTicks(most, count) {
  if (!(most > 0)) return [];
  const power = 10 ** Math.floor(Math.log10(most / count));
  const gap = power * [1, 2, 5, 10].find((factor) => factor * power * count >= most);
  return Array.from({ length: Math.floor(most / gap) + 1 }, (_, i) => i * gap);
}

function powersOfTen(least, most) {
  const powers = [];
  for (let power = Math.ceil(Math.log10(least)); 10 ** power <= most; ++power) powers.push(10 ** power);
  return powers;
}

/** An emptied chart, with room for its axes. */
class Plot {
  constructor(id, left) {
    this.element = byId(id);
    this.element.replaceChildren();
    const { width, height } = this.element.getBoundingClientRect();
    Object.assign(this, { left, right: width, top: 4, bottom: height - 18 });
  }

  add(...element) {
    this.element.append(svg(...element));
  }

  label(x, y, anchor, text) {
    this.add("text", { x, y, "text-anchor": anchor }, text);
  }

  note(text) {
    this.label(this.right / 2, this.bottom / 2, "middle", text);
  }

  xAxis(ticks, x, write) {
    for (const tick of ticks) {
      this.add("line", { class: "grid", x1: x(tick), x2: x(tick), y1: this.top, y2: this.bottom + 3 });
      this.label(x(tick), this.bottom + 15, x(tick) > this.right - 24 ? "end" : "middle", write(tick));
    }
  }

  yAxis(ticks, y, write) {
    for (const tick of ticks) {
      this.add("line", { class: "grid", x1: this.left, x2: this.right, y1: y(tick), y2: y(tick) });
      this.label(this.left - 6, y(tick) + 4, "end", write(tick));
    }
  }

  timeAxis(total) {
    const x = linear(0, total, this.left, this.right);
    this.xAxis(roundTicks(total, this.right / 90), x, (tick) => asTime(tick, briefly));
    return x;
  }
}

function drawTimeline(profile, steps) {
  const plot = new Plot("timeline", 0);
  const x = plot.timeAxis(profile.steps_us);
  const height = plot.bottom - plot.top;
  for (const step of steps.filter(({ time }) => time > 0)) {
    const span = x(step.start + step.time) - x(step.start);
    const column = { x: x(step.start), width: span - Math.min(1, span / 5) };
    const solid = height * Math.min(1, step.floor / step.time);
    plot.add(
      "g",
      { class: step.bound, "data-step": step.index },
      svg("rect", { class: "time", ...column, y: plot.top, height }),
      svg("rect", { class: "floor", ...column, y: plot.bottom - solid, height: solid }),
    );
  }
}

function drawRoofline(profile, steps) {
  const plot = new Plot("roofline", 76);
  const points = steps
    .filter(({ work, microseconds }) => work.operations > 0 && microseconds > 0)
    .map((step) => ({ step, intensity: step.work.operations / step.work.bytes, rate: step.operationsASecond }))
    .sort((a, b) => b.step.time - a.step.time);
  if (points.length === 0) return plot.note("No step multiplies matrices.");

  const bandwidth = profile.bytes_per_second;
  const roofs = Object.entries(profile.operations_per_second);
  const intensities = [...points.map(({ intensity }) => intensity), ...roofs.map(([, peak]) => peak / bandwidth)];
  const rates = [...points.map(({ rate }) => rate), ...roofs.map(([, peak]) => peak)];
  // The lower left corner lies on the slope of the roof. Each axis spans more than a decade, so that it has a tick.
  const [xMost, yMost] = [Math.max(...intensities) * 3, Math.max(...rates) * 2];
  const yLeast = Math.min(Math.min(...rates) / 1.5, (Math.min(...intensities) / 1.5) * bandwidth, yMost / 12);
  const xLeast = yLeast / bandwidth;
  const x = logarithmic(xLeast, xMost, plot.left, plot.right);
  const y = logarithmic(yLeast, yMost, plot.bottom, plot.top);
  plot.xAxis(powersOfTen(xLeast, xMost), x, (tick) => tick.toLocaleString("en"));
  plot.yAxis(powersOfTen(yLeast, yMost), y, (tick) => `${asFlop(tick)}/s`);
  plot.label(plot.right, plot.bottom - 4, "end", "operations a byte");
  const legend = roofs.map(([precision, peak]) => `${precision} roof: ${asFlop(peak)}/s`);
  plot.label(plot.left, plot.top + 6, "start", legend.join(", "));

  for (const [, peak] of roofs) {
    const corners = [[xLeast, yLeast], [peak / bandwidth, peak], [xMost, peak]];
    plot.add("polyline", { class: "roof", points: corners.map(([a, b]) => `${x(a)},${y(b)}`).join(" ") });
  }
  for (const { step, intensity, rate } of points) {
    const r = Math.max(2, 7 * Math.sqrt(step.time / points[0].step.time));
    plot.add("circle", { class: step.bound, "data-step": step.index, cx: x(intensity), cy: y(rate), r });
  }
}

function drawMemory(profile, steps) {
  const plot = new Plot("memory", 48);
  if (profile.activation_bytes === 0) return plot.note("No value lies between steps.");
  const x = plot.timeAxis(profile.steps_us);
  const y = linear(0, profile.activation_bytes, plot.bottom, plot.top);
  plot.yAxis(roundTicks(profile.activation_bytes, 5), y, asBytes);
  for (const step of steps) {
    for (const { offset, bytes, steps: lifetime } of step.placements) {
      const last = steps[step.index + lifetime - 1];
      const width = Math.max(1, x(last.start + last.time) - x(step.start));
      const height = Math.max(1, y(offset) - y(offset + bytes));
      const box = { x: x(step.start), y: y(offset) - height, width, height };
      plot.add("rect", { class: "value", "data-step": step.index, ...box });
    }
  }
}
