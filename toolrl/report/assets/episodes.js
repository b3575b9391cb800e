const PAGE = 20;

const paid = (rewards) => Object.entries(rewards ?? {}).map(([name, value]) => el("span.chip", `${name} ${signed(value)}`));
const said = (speaker, kind, ...content) => el("div.said", el("span.dim", speaker), el(`div.${kind}`, content));
const verdict = (episode) => (episode.correct ? "good" : episode.correct === false ? "bad" : "warn");

const callText = (call) => `${call.name}(${asText(call.arguments)})`;

function earlierView(message) {
  const text = [message.content, ...(message.tool_calls ?? []).map((call) => callText(call.function))].filter(Boolean).join("\n");
  return said(message.role === "tool" ? message.name : message.role, "text.dim", text);
}

function turnView(turn, trained) {
  const advantage = trained && el(`span.chip.${turn.advantage > 0 ? "good" : turn.advantage < 0 ? "bad" : "dim"}`, `advantage ${signed(turn.advantage)}`);
  return [
    said("model", "text", turn.text, turn.cut_off && el("span.warn", " … cut off"), turn.malformed && el("span.bad", " (malformed)")),
    turn.calls.map((call) => said(call.name, call.error ? "text.bad" : "text.result", call.error ?? call.result)),
    turn.user && said("user", "text", turn.user),
    said("", "chips", paid(turn.rewards), advantage),
  ];
}

function episodeView(episode, place, outcome, trained) {
  const total = [episode, ...episode.turns].flatMap((each) => Object.values(each.rewards ?? {})).reduce((a, b) => a + b, 0);
  const summary = el("summary",
    el(`span.${verdict(episode)}`, outcome), el("span.prompt", episode.prompt), el("span.dim", place), el("span.total", trained ? signed(total) : ""));
  return el("details.episode", summary,
    (episode.history ?? []).map(earlierView),
    said("user", "text", episode.prompt),
    episode.turns.map((turn) => turnView(turn, trained)),
    said("outcome", "chips",
      paid(episode.rewards),
      el("span.chip", episode.stop_reason),
      episode.expected != null && el("span.chip", "expected ", episode.expected),
      episode.expected_calls?.length > 0 && el("span.chip", "expected ", episode.expected_calls.map(callText).join(" ")),
      episode.reply && el("span.chip", [`reply ${number(episode.reply.value)}`, ...episode.reply.reasons].join(" · ")),
      episode.broken_rules?.length > 0 && el("span.chip.bad", `breaks ${episode.broken_rules.join(", ")}`),
      (episode.unscored || episode.failure) && el("span.chip.warn", episode.unscored || episode.failure)));
}

const wordsOf = (episode) =>
  [...(episode.history ?? []).map((message) => message.content), episode.prompt, ...episode.turns.flatMap((turn) => [turn.text, turn.user, ...turn.calls.map((call) => call.error ?? call.result)])].join("\n").toLowerCase();

function episodesSection(data) {
  const { index } = data;
  let matches = [], page = 0, latest = 0, open = {};
  async function episodeAt(n) {
    const block = 1 + Math.floor(n / data.chunk);
    if (open.block !== block) open = { block, episodes: unpack(block) };
    return (await open.episodes)[n % data.chunk];
  }

  const filters = [
    ["run", "Run", "All runs", data.runs.map((run) => run.name)],
    ["kind", "Kind", "All kinds", data.kinds],
    ["env", "Environment", "All environments", data.envs],
    ["fate", "Outcome", "All outcomes", data.fates],
    ["guided", "Guidance", "Guided or not", ["Unguided", "Guided"]],
  ].filter(([, , , options]) => options.length > 1).map(([column, label, all, options]) => [column, choice(label, [all, ...options], filter)]);
  const input = (type, label) => Object.assign(el("input"), { type, placeholder: label, ariaLabel: label, min: 0, oninput: filter });
  const step = input("number", "Step"), search = input("search", "Search the text");
  const button = (label, change) => Object.assign(el("button", label), { onclick: () => { page += change; show(++latest); } });
  const newer = button("Newer", -1), older = button("Older", 1), count = el("span.count"), list = el("div.list");

  async function filter() {
    const request = ++latest, words = search.value.toLowerCase();
    const wanted = filters.filter(([, select]) => select.selectedIndex).map(([column, select]) => [index[column], select.selectedIndex - 1]);
    if (step.value !== "") wanted.push([index.step, Number(step.value)]);
    const found = [];
    count.textContent = "Searching…";
    for (let n = index.run.length - 1; n >= 0 && request === latest; n--) {
      if (wanted.every(([column, value]) => column[n] === value) && (!words || wordsOf(await episodeAt(n)).includes(words))) found.push(n);
    }
    if (request !== latest) return;
    [matches, page] = [found, 0];
    await show(request);
  }

  async function show(request) {
    const views = [];
    for (const n of matches.slice(page * PAGE, (page + 1) * PAGE)) {
      const episode = await episodeAt(n);
      const place = [data.runs.length > 1 && data.runs[index.run[n]].name, data.envs.length > 1 && episode.env,
        `${data.kinds[index.kind[n]].toLowerCase()}, step ${index.step[n]}`, `task ${episode.task}`, episode.guided && (episode.help ? `guided by ${episode.help}` : "guided")];
      views.push(episodeView(episode, place.filter(Boolean).join(" · "), data.fates[index.fate[n]], index.kind[n] === 0));
    }
    if (request !== latest) return;
    if (views.length) views[0].open = true;
    list.replaceChildren(...views);
    count.textContent = views.length ? `${page * PAGE + 1} to ${page * PAGE + views.length} of ${matches.length.toLocaleString("en")}` : "None match";
    [newer.disabled, older.disabled] = [page === 0, (page + 1) * PAGE >= matches.length];
  }

  const controls = el("div.controls", filters.map(([, select]) => select), step, search, el("div.pager", count, newer, older));
  return [el("section", el("h2", "Episodes"), controls, list), filter];
}
