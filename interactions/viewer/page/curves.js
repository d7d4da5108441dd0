// A chart for each metric, with the runs overlaid.

const COLOURS = ["#3b82f6", "#f59e0b", "#10b981", "#ec4899", "#8b5cf6", "#06b6d4", "#ef4444", "#84cc16"];
const HEADLINE = ["reward/mean", "success/mean", "eval/reward/mean", "entropy", "groups/mixed", "logprob_gap", "loss"];
const AXIS = {
  stroke: "#858b96",
  font: "11px Inter, system-ui, sans-serif",
  grid: { stroke: "#8881", width: 1 },
  ticks: { show: false },
};
const STEPS = [1, 10, 100, 1e3, 1e4, 1e5, 1e6, 1e7].flatMap((power) => [power, 2 * power, 5 * power]);

async function curvesView(runs, query, signal) {
  const hidden = new Set(query.hide?.split(",").map(Number));
  const smoothing = Math.min(0.99, +query.smooth || 0);
  const shown = runs.map((run, at) => ({ name: run.name, at, colour: COLOURS[at % COLOURS.length] }));
  const [notes, grid, charts] = [h("div"), h("div.charts"), new Map()];
  const toggle = (at) => [...hidden].filter((each) => each !== at).concat(hidden.has(at) ? [] : at).join();

  async function update() {
    const drawn = shown.filter((run) => !hidden.has(run.at));
    for (const run of drawn) Object.assign(run, await call("curves", { run: run.name }));
    const rank = (key) => (HEADLINE.includes(key) ? HEADLINE.indexOf(key) : HEADLINE.length + key.startsWith("eval/"));
    const keys = [...new Set(drawn.flatMap((run) => Object.keys(run.curves)))].sort().sort((a, b) => rank(a) - rank(b));
    for (const key of keys) {
      if (!charts.has(key)) charts.set(key, chart(key, drawn, key.startsWith("eval/") ? 0 : smoothing, signal));
      charts.get(key).update();
    }
    if (keys.length !== grid.querySelectorAll("figure").length || !keys.length) {
      grid.replaceChildren(...(keys.length ? keys.map((key) => charts.get(key).element) : [h("p.empty", "No metrics yet.")]));
    }
    const note = (run) =>
      Object.entries(run.diagnoses).map(([trouble, remedy]) =>
        h("p.note", h("b", runs.length > 1 && `${run.name}: `, `${trouble}. `), remedy),
      );
    notes.replaceChildren(...drawn.flatMap(note));
  }

  await update();
  const chips = shown.map((run) =>
    h(hidden.has(run.at) ? "a.chip.off" : "a.chip", { href: link("curves", { ...query, hide: toggle(run.at) }) },
      h("i", { style: `background: ${run.colour}` }), run.name),
  );
  const onchange = (event) => (location.hash = link("curves", { ...query, smooth: +event.target.value || null }));
  const slider = h("input", { type: "range", min: 0, max: 0.99, step: 0.01, value: smoothing, onchange });
  const hint = h("span.hint", "Click a point for its episodes. Drag to zoom, double-click to reset.");
  return { element: [h("div.bar", chips, hint, h("label", "Smoothing", slider)), notes, grid], update };
}

function smoothed(values, weight) {
  let [sum, total] = [0, 0];
  return values.map((value) => (sum = sum * weight + value) / (total = total * weight + 1));
}

/** It is drawn only once it comes into view: a run has dozens of metrics. */
function chart(key, runs, smoothing, signal) {
  const [values, area] = [h("span.values"), h("div.plot")];
  const element = h("figure", h("figcaption", h("b", { title: key }, key), values), area);
  const curves = () => runs.map((run) => (Object.hasOwn(run.curves, key) ? run.curves[key] : [[], []]));
  let plot, zoomed, opening;

  function data() {
    const smooth = smoothing ? curves().map(([steps, raw]) => [steps, smoothed(raw, smoothing)]) : [];
    return uPlot.join([...curves(), ...smooth]);
  }

  function showValues(at) {
    const value = (run) => (at == null ? curves()[run][1].at(-1) : plot.data[run + 1][at]);
    const each = runs.map(({ colour }, run) => h("span", { style: `color: ${colour}` }, number(value(run))));
    values.replaceChildren(...(at == null ? [] : [h("span", `step ${plot.data[0][at]}`)]), ...each);
  }

  function draw() {
    const series = (faint) =>
      runs.map(({ colour }, run) => ({
        stroke: colour + (faint ? "40" : ""),
        width: faint ? 1 : 1.75,
        spanGaps: true,
        points: { show: () => !faint && curves()[run][0].length < 12, size: 5, fill: colour },
      }));
    const widened = (low, high, by) => (low === high ? [low - by, high + by] : null);
    const options = {
      width: area.clientWidth,
      height: area.clientHeight,
      legend: { show: false },
      padding: [10, 12, 0, 0],
      cursor: { y: false, sync: { key: "step" }, drag: { dist: 6 } },
      scales: {
        x: { time: false, range: (_, low, high) => widened(low, high, 1) ?? [low, high] },
        y: { range: (_, low, high) => widened(low, high, Math.abs(low) || 1) ?? uPlot.rangeNum(low, high, 0.1, true) },
      },
      axes: [{ ...AXIS, size: 26, incrs: STEPS }, { ...AXIS, size: 52, values: (_, ticks) => ticks.map(number) }],
      series: [{}, ...series(smoothing), ...(smoothing ? series(false) : [])],
      hooks: { setCursor: [() => plot && showValues(plot.cursor.idx)], setSelect: [() => (zoomed = true)] },
    };
    plot = new uPlot(options, data(), area);
    plot.over.onclick = (event) => {
      clearTimeout(opening);
      const [at, height] = [plot.cursor.idx, plot.cursor.top];
      if (event.detail > 1) zoomed = false;
      if (at == null || event.detail > 1) return;
      const distance = (run) => Math.abs(plot.valToPos(plot.data[run + 1][at] ?? Infinity, "y") - height);
      const nearest = runs[[...runs.keys()].sort((a, b) => distance(a) - distance(b))[0]];
      const [step, split] = [plot.data[0][at], key.startsWith("eval/") ? "eval" : "episodes"];
      const open = () => (location.hash = link("episodes", { run: nearest.name, split, first: step, last: step }));
      opening = setTimeout(open, 300); // unless a second click follows
    };
  }

  const watchers = [
    new IntersectionObserver((seen) => seen.some((each) => each.isIntersecting) && !plot && draw(), { rootMargin: "300px" }),
    new ResizeObserver(() => area.clientWidth && plot?.setSize({ width: area.clientWidth, height: area.clientHeight })),
  ];
  watchers.forEach((watcher) => watcher.observe(area));
  signal.addEventListener("abort", () => {
    watchers.forEach((watcher) => watcher.disconnect());
    plot?.destroy();
  });
  return {
    element,
    update() {
      plot?.setData(data(), !zoomed);
      showValues(null);
    },
  };
}
