// Every name is inserted as text, never as markup.
"use strict";

const PAGE_SIZE = 60;
const MAX_SOURCE_ROWS = 500;
const getElement = (id) => document.getElementById(id);
const data = JSON.parse(getElement("data").textContent);
const pageCount = Math.max(Math.ceil(data.entries.length / PAGE_SIZE), 1);
const formatCount = (count) => count.toLocaleString("en");
// The frames of one video have the same key, and so share a decision.
const getKey = (entry) => JSON.stringify(entry.key);

let decisions = {};
let selectedIndex = 0;
let renderedPage = -1;
let isSaved = true;

function appendElement(parent, tag, properties = {}) {
  return parent.appendChild(Object.assign(document.createElement(tag), properties));
}

// Storage may be disabled or full. The decisions then last until the page is closed, which asks first.
function accessStorage(action) {
  try {
    action(localStorage);
  } catch (error) {
    console.warn(error);
  }
}

function loadDecisions() {
  accessStorage((storage) => (decisions = JSON.parse(storage.getItem(data.storageKey)) ?? {}));
}

function renderSummary() {
  const { scored_count: scored, flagged_count: flagged, error_count: errors } = data.totals;
  const sentences = [`Images scored: ${formatCount(scored)}. Flagged: ${formatCount(flagged)}. Errors: ${formatCount(errors)}.`];
  if (data.falseAlarm) sentences.push(`Expected false alarms: ${(data.falseAlarm * scored).toFixed(1)}.`);
  if (data.entries.length < flagged + errors) {
    sentences.push(`Only ${formatCount(data.entries.length)} entries are shown; raise --limit to see the rest.`);
  }
  if (data.isUnfinished) sentences.push("The scan is unfinished.");
  getElement("summary").textContent = sentences.join(" ");
  getElement("legend").textContent = data.entries.length
    ? "Flagged images come first, the most suspicious at the top, and then the unscored ones. a4d filter drops every " +
      "entry that you do not keep. In the residual, sensor or film grain is fine and random, while a perturbation " +
      "often shows coloured swirls, ripples or a repeating texture."
    : "No image was flagged, so there is nothing to review.";
}

function renderHistogram() {
  const histogram = getElement("histogram");
  const binCount = data.histogram.length;
  const formatHeight = (count) => `${(100 * count) / Math.max(...data.histogram, 1)}%`;
  data.histogram.forEach((count, index) => {
    const title = `${index / binCount} to ${(index + 1) / binCount}: ${formatCount(count)}`;
    appendElement(histogram, "div", { className: "bar", title }).style.height = formatHeight(count);
  });
  appendElement(histogram, "div", { className: "uniform" }).style.bottom = formatHeight(data.totals.scored_count / binCount);
}

function renderSources() {
  const computeShare = (source) => source.flagged_count / Math.max(source.scored_count, 1);
  const sources = data.sources.toSorted((a, b) => computeShare(b) - computeShare(a) || b.flagged_count - a.flagged_count);
  for (const source of sources.slice(0, MAX_SOURCE_ROWS)) {
    const row = appendElement(getElement("sources"), "tr");
    const counts = [source.scored_count, source.error_count, source.flagged_count].map(formatCount);
    for (const textContent of [source.name, ...counts, `${(100 * computeShare(source)).toFixed(1)}%`]) {
      appendElement(row, "td", { textContent });
    }
    appendElement(row.lastChild, "progress", { value: computeShare(source) });
  }
  if (sources.length > MAX_SOURCE_ROWS) {
    getElement("sources-note").textContent = `The ${MAX_SOURCE_ROWS} highest of ${formatCount(sources.length)} are shown.`;
  }
}

function createEntry(entry, index) {
  const article = getElement("entry").content.firstElementChild.cloneNode(true);
  const previews = article.querySelector(".previews");
  article.dataset.index = index;
  article.querySelector(".name").textContent = entry.name;
  article.querySelector(".details").textContent = entry.error
    ? "Unscored"
    : `#${index + 1}, score ${entry.score.toFixed(2)}, p-value ${entry.p_value.toPrecision(2)}`;
  if (entry.prefix) {
    const captions = {
      "thumbnail.jpg": `Image, ${entry.frameSize.join("×")}`,
      "region.png": "Most suspicious region, 1:1",
      "residual.png": `Its residual, ×${data.residualGain}`,
    };
    for (const [suffix, caption] of Object.entries(captions)) {
      const figure = appendElement(previews, "figure");
      appendElement(figure, "img", { alt: caption, src: `${entry.prefix}-${suffix}` });
      appendElement(figure, "figcaption", { textContent: caption });
    }
  } else {
    previews.textContent = entry.error ?? `No preview: ${entry.previewError}`;
  }
  if (!entry.key) article.querySelectorAll("button").forEach((button) => button.remove());
  return article;
}

function renderEntries() {
  const page = Math.floor(selectedIndex / PAGE_SIZE);
  if (page !== renderedPage) {
    const start = page * PAGE_SIZE;
    const entries = data.entries.slice(start, start + PAGE_SIZE);
    getElement("entries").replaceChildren(...entries.map((entry, offset) => createEntry(entry, start + offset)));
    renderedPage = page;
    history.replaceState(null, "", `#${page + 1}`);
  }
  getElement("page").value = page + 1;
  getElement("previous").disabled = page === 0;
  getElement("next").disabled = page === pageCount - 1;
  for (const article of getElement("entries").children) {
    const decision = decisions[getKey(data.entries[article.dataset.index])] ?? "";
    article.dataset.decision = decision;
    article.classList.toggle("selected", Number(article.dataset.index) === selectedIndex);
    for (const button of article.querySelectorAll("button")) {
      button.setAttribute("aria-pressed", button.dataset.decision === decision);
    }
  }
  const values = Object.values(decisions);
  const keepCount = values.filter((decision) => decision === "keep").length;
  getElement("progress").textContent = `${keepCount} to keep, ${values.length - keepCount} to drop`;
}

function selectEntry(index) {
  selectedIndex = Math.max(Math.min(index, data.entries.length - 1), 0);
  renderEntries();
  const article = document.querySelector("article.selected");
  article?.focus({ preventScroll: true });
  article?.scrollIntoView({ block: "nearest" });
}

function selectPage(page) {
  selectEntry(Math.max(Math.min(page, pageCount - 1), 0) * PAGE_SIZE);
}

// An undefined `decision` removes the mark.
function markSelected(decision) {
  const entry = data.entries[selectedIndex];
  if (!entry?.key) return;
  if (decision) decisions[getKey(entry)] = decision;
  else delete decisions[getKey(entry)];
  isSaved = false;
  accessStorage((storage) => storage.setItem(data.storageKey, JSON.stringify(decisions)));
  renderEntries();
}

function markAndAdvance(decision) {
  markSelected(decision);
  selectEntry(selectedIndex + 1);
}

function saveDecisions() {
  const lines = Object.entries(decisions).map(([key, decision]) => `${JSON.stringify({ ...JSON.parse(key), decision })}\n`);
  const href = URL.createObjectURL(new Blob(lines, { type: "application/jsonl" }));
  Object.assign(document.createElement("a"), { href, download: "decisions.jsonl" }).click();
  isSaved = true;
}

const KEY_ACTIONS = {
  k: () => markAndAdvance("keep"),
  d: () => markAndAdvance("drop"),
  u: () => markSelected(undefined),
  arrowright: () => selectEntry(selectedIndex + 1),
  arrowleft: () => selectEntry(selectedIndex - 1),
  n: () => selectPage(renderedPage + 1),
  p: () => selectPage(renderedPage - 1),
  s: saveDecisions,
};

document.addEventListener("keydown", (event) => {
  const action = KEY_ACTIONS[event.key.toLowerCase()];
  if (!action || event.ctrlKey || event.metaKey || event.altKey || event.target.matches("input")) return;
  event.preventDefault();
  action();
});
getElement("entries").addEventListener("click", (event) => {
  const article = event.target.closest("article");
  if (!article) return;
  selectedIndex = Number(article.dataset.index);
  const decision = event.target.closest("button")?.dataset.decision;
  if (decision) markSelected(decision === article.dataset.decision ? undefined : decision);
  else renderEntries();
});
getElement("previous").addEventListener("click", KEY_ACTIONS.p);
getElement("next").addEventListener("click", KEY_ACTIONS.n);
getElement("save").addEventListener("click", saveDecisions);
getElement("page").addEventListener("change", (event) => selectPage((parseInt(event.target.value) || 1) - 1));
addEventListener("storage", () => {  // another tab changed the decisions
  loadDecisions();
  renderEntries();
});
addEventListener("beforeunload", (event) => isSaved || event.preventDefault());

getElement("page").max = getElement("page-count").textContent = pageCount;
selectedIndex = (Math.max(Math.min(parseInt(location.hash.slice(1)) || 1, pageCount), 1) - 1) * PAGE_SIZE;
loadDecisions();
renderSummary();
renderHistogram();
renderSources();
renderEntries();
