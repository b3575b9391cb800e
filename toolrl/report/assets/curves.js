const FIRST_CURVES = ["accuracy", "solved_alone_share", "solved_with_help_share", "call_rate", "reward", "flat_share", "sampled_entropy"];
const COLOURS = 6;

function drawCurve(holder, runs, key) {
  const isShare = /accuracy$|_rate$|_share$/.test(key);
  const lines = [];
  runs.forEach((run, n) => {
    const stroke = cssValue(`--series-${n % COLOURS}`);
    const name = runs.length > 1 ? run.name : "training";
    if (run.curves[key]) lines.push([{ label: name, stroke, width: 1.75, points: { show: run.curves.step.length < 3 } }, [run.curves.step, run.curves[key]]]);
    for (const [label, results, dash] of [["validation", run.validations, [4, 4]], ["held-out", run.evaluations]]) {
      const found = results.filter((result) => result.metrics?.[key]);
      if (!found.length || (runs.length > 1 && !dash)) continue;
      const colour = runs.length > 1 ? stroke : cssValue(dash ? "--series-1" : "--series-2");
      const style = { stroke: colour, dash, points: { show: true, size: 7, fill: colour }, ...(dash ? {} : { paths: () => null }) };
      lines.push([{ label: runs.length > 1 ? `${name} ${label}` : label, ...style }, [found.map((r) => r.step), found.map((r) => r.metrics[key].mean)]]);
    }
  });
  holder.plot?.destroy();
  if (!lines.length) return;
  const format = isShare ? percent : number;
  const axis = { stroke: cssValue("--dim"), grid: { stroke: cssValue("--line"), width: 1 }, ticks: { show: false } };
  const options = {
    width: holder.clientWidth,
    height: 170,
    scales: { x: { time: false }, y: isShare ? { range: [0, 1.03] } : {} },
    axes: [
      { ...axis, size: 28, incrs: [1, 2, 5, 10, 20, 50, 100, 200, 500, 1e3, 2e3, 5e3, 1e4, 1e5] },
      { ...axis, size: 46, values: (_, ticks) => ticks.map((tick) => (isShare ? `${Math.round(100 * tick)}%` : number(tick))) },
    ],
    series: [{ label: "step" }, ...lines.map(([style]) => ({ ...style, spanGaps: true, value: (_, value) => (value == null ? "" : format(value)) }))],
  };
  options.series[0].value = (_, value) => value ?? "";
  holder.plot = new uPlot(options, uPlot.join(lines.map(([, points]) => points)), holder);
}

function drawTrade(holder, runs) {
  const lines = runs.map((run, n) => [run, run.evaluations.at(-1)?.trade, n]).filter(([, trade]) => trade?.accuracy);
  const axis = { stroke: cssValue("--dim"), grid: { stroke: cssValue("--line"), width: 1 }, values: (_, ticks) => ticks.map((tick) => `${Math.round(100 * tick)}%`) };
  const value = (_, share) => (share == null ? "" : percent(share));
  const series = lines.map(([run, , n]) => ({ label: run.name, stroke: cssValue(`--series-${n % COLOURS}`), width: 1.75, value }));
  const options = { width: holder.clientWidth, height: 170, scales: { x: { time: false } }, axes: [{ ...axis, size: 28 }, { ...axis, size: 46 }], series: [{ label: "handed over", value }, ...series] };
  holder.plot?.destroy();
  holder.plot = new uPlot(options, uPlot.join(lines.map(([, trade]) => [trade.handed_over, trade.accuracy])), holder);
}

function curvesSection(runs) {
  const keys = [...new Set(runs.flatMap((run) => Object.keys(run.curves)))].filter((key) => key !== "step").sort();
  const redraws = [];
  const first = [...FIRST_CURVES, keys.find((key) => key.startsWith("reward/")) ?? "tokens"];
  const cards = first.filter((key) => keys.includes(key)).map((key) => {
    const holder = el("div.plot");
    const redraw = () => drawCurve(holder, runs, picker.value);
    const picker = choice("Metric", keys, redraw);
    picker.selectedIndex = keys.indexOf(key);
    redraws.push(redraw);
    return el("div.card", picker, holder);
  });
  if (runs.some((run) => run.warm_start)) {
    const holder = el("div.plot");
    const asRuns = runs.map(({ name, warm_start: warm }) => ({ name, curves: warm ? { step: warm.update, loss: warm.loss } : {}, validations: [], evaluations: [] }));
    redraws.push(() => drawCurve(holder, asRuns, "loss"));
    cards.unshift(el("div.card.warm", el("h3", "The warm start's loss, by update"), holder));
  }
  if (runs.some((run) => new Set(run.evaluations.at(-1)?.trade?.accuracy).size > 1)) {
    const holder = el("div.plot");
    redraws.push(() => drawTrade(holder, runs));
    cards.push(el("div.card.trade", el("h3", "Right, if the least likely episodes are handed over"), holder));
  }
  const redrawAll = () => redraws.forEach((redraw) => redraw());
  addEventListener("resize", redrawAll);
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", redrawAll);
  return [el("section", el("h2", "Curves"), cards.length ? el("div.grid", cards) : el("p.dim", "No step has finished.")), redrawAll];
}
