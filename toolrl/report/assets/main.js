function resultsTable(data, title, results) {
  const names = [...new Set(results.flatMap(([, result]) => Object.keys(result.metrics)))];
  const rows = names.map((name) => {
    const [label, isShare] = Object.hasOwn(data.metrics, name) ? data.metrics[name] : [name, true];
    const isOnLogs = names.includes("score");
    const format = isShare ? percent : number;
    const cells = results.map(([, { metrics: { [name]: found } }]) =>
      el("td", format(found?.mean), el("span.interval", found && `${format(found.low)} to ${format(found.high)}`)));
    return el(name === (isOnLogs ? "score" : "accuracy") ? "tr.main" : "tr", el("th", isOnLogs && name === "accuracy" ? "Calls match" : label), cells);
  });
  const heading = el("tr", el("th", title), results.map(([name]) => el("th", name)));
  return el("table", el("thead", heading), el("tbody", rows));
}

function resultsCard(data, run) {
  const named = (result) => (result.phase === "warm_start" ? "Warm start" : result.step ? `After ${result.step} steps` : result.phase === "after" ? "Kept" : "Before");
  const results = run.evaluations.map((result) => [named(result), result]);
  if (!results.length) return el("div.card", el("h3", run.name), el("p.dim", "Not evaluated yet."));
  const [first, last] = [run.evaluations[0], run.evaluations.at(-1)];
  const envs = Object.keys(last.envs ?? {}).map((env) =>
    resultsTable(data, env, results.filter(([, result]) => result.envs?.[env]).map(([name, result]) => [name, result.envs[env]])));
  const [headline, word] = first.metrics.score && last.metrics.score ? ["score", " score"] : ["accuracy", " correct"];
  const change = [...new Set([first, last])].map((result) => percent(result.metrics[headline]?.mean)).join(" → ");
  return el("div.card",
    el("div.headline", el("h3", run.name), el("span.big", change, el("span.dim", word))),
    resultsTable(data, `${last.tasks} held-out tasks, with 95% intervals`, results), envs,
    last.model_made ? el("p.warn", last.model_made) : []);
}

function unlikeNotice(runs) {
  const measured = runs.map((run) => run.evaluations.at(-1)?.provenance).filter(Boolean);
  const unlike = ["tasks", "check", "tools", "template", "sampling"].filter((key) => new Set(measured.map((each) => asText(each[key]))).size > 1);
  return unlike.length > 0 && el("p.warn", `These runs were measured with different ${unlike.join(", ")}, so their figures are not alike.`);
}

function failuresSection(runs) {
  const cards = runs.filter((run) => run.evaluations.at(-1)?.failures?.length).map((run) =>
    el("div.card", el("h3", run.name), run.evaluations.at(-1).failures.slice(0, 20).map((each) =>
      el("details.failure",
        el("summary", `${each.count} × ${each.kind.replaceAll("_", " ")}`, el("span.dim", " ", [each.tool, each.argument].filter(Boolean).join(" · "))),
        el("p", each.advice),
        el("pre", Object.entries(each.example).map(([name, text]) => `${name}:${name === "conversation" ? "\n" : " "}${text}`).join("\n"))))));
  return cards.length > 0 && el("section", el("h2", "Why it is wrong"), cards);
}

function findingsSection(runs) {
  const cards = runs.flatMap((run) => run.findings.map((finding) =>
    el("div.card.finding",
      el("h3", el(finding.level === "info" ? "span.dim" : "span.warn", finding.code), runs.length > 1 && el("span.dim", ` · ${run.name}`)),
      el("p", finding.message),
      (finding.episodes ?? []).map((episode) =>
        episodeView(episode, finding.strategy ? "scripted" : `task ${episode.task}`, episode.correct ? "correct" : "wrong", true)))));
  return el("section", el("h2", "Findings"), cards.length ? cards : el("p.dim", "No audit warning or alarm is on record."));
}

(async () => {
  const data = await unpack(0);
  const [curves, drawCurves] = curvesSection(data.runs);
  const [episodes, showEpisodes] = episodesSection(data);
  const recipes = data.runs.map((run) => el("details.card", el("summary", run.name), el("pre", run.recipe)));
  document.title = `toolrl: ${data.runs.map((run) => run.name).join(", ")}`;
  document.querySelector("main").replaceChildren(
    el("h1", "toolrl report"),
    el("section", el("h2", "Before and after"), unlikeNotice(data.runs), el("div.grid.wide", data.runs.map((run) => resultsCard(data, run)))),
    failuresSection(data.runs) || "", curves, findingsSection(data.runs), episodes, el("section", el("h2", "Recipes"), recipes));
  drawCurves();
  await showEpisodes();
})();
