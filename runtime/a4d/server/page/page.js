"use strict";

const MAX_CONCURRENT_REQUESTS = 3;
const SLOW_SECONDS = 5;
const TIMEOUT_SECONDS = 120;
const LABELS = {
  queued: "Waiting",
  scoring: "Scoring…",
  clean: "Clean",
  adversarial: "Adversarial",
  failed: "Not scored",
};
const CLEAN_DETAIL = "No perturbation was found. A faint or adaptive attack can still pass.";
const ADVERSARIAL_DETAIL = "It appears to carry a perturbation. Select the image to enlarge its heat map.";

const getElement = (id) => document.getElementById(id);
let rows = [];

/** One submitted file. A file that is chosen again gets a new row, which replaces this one. */
class Row {
  constructor(file) {
    this.file = file;
    this.element = getElement("row-template").content.firstElementChild.cloneNode(true);
    this.find(".name").textContent = file.name;
    this.find(".retry").addEventListener("click", () => retryRows([this]));
    const thumbnail = this.find(".thumbnail");
    thumbnail.addEventListener("click", () => (thumbnail.ariaPressed = thumbnail.ariaPressed !== "true"));
    this.find("img").addEventListener("load", (event) => (event.target.hidden = false));
    this.find("img").src = this.previewUrl = URL.createObjectURL(file);
    this.setState("queued");
  }

  find(selector) {
    return this.element.querySelector(selector);
  }

  setState(state, detail = "", canRetry = false) {
    Object.assign(this, { state, canRetry });
    this.element.dataset.state = state;
    this.find(".verdict").textContent = LABELS[state];
    this.find(".time").textContent = ["queued", "scoring"].includes(state) ? "" : new Date().toLocaleTimeString();
    this.find(".detail").textContent = detail;
    this.find(".retry").hidden = !canRetry;
  }

  async score() {
    const { signal } = (this.controller = new AbortController());
    this.setState("scoring");
    const slowTimer = setTimeout(() => {
      this.setState("scoring", "The server is slow to answer. You can keep waiting, or retry.", true);
      updatePage();
    }, SLOW_SECONDS * 1000);
    signal.addEventListener("abort", () => clearTimeout(slowTimer));
    const outcome = await requestVerdict(this.file, signal);
    clearTimeout(slowTimer);
    if (signal.aborted) return;
    if (outcome.heatMap) this.find("img").src = outcome.heatMap;
    this.setState(outcome.state, outcome.detail, outcome.canRetry);
    updatePage();
  }

  remove() {
    this.controller?.abort();
    URL.revokeObjectURL(this.previewUrl);
    this.element.remove();
  }
}

/** Return the row's new state. Anything but a verdict from the server is `failed`. */
async function requestVerdict(file, signal) {
  const buildFailure = (detail, canRetry) => ({ state: "failed", detail, canRetry });
  const maxBytes = Number(getElement("file").dataset.maxBytes);
  if (file.size > maxBytes) return buildFailure(`The file exceeds this server's limit of ${maxBytes / 1e6} MB.`, false);
  const content = await file.arrayBuffer().catch(() => null);
  if (!content) return buildFailure("It is a directory, or it changed on disk. Choose the file again.", false);

  const key = String.fromCharCode(...new TextEncoder().encode(getElement("key").value.trim()));
  let response;
  try {
    response = await fetch("v1/explain", {
      method: "POST",
      headers: { "Content-Type": "application/octet-stream", "X-API-Key": key },
      body: content,
      signal: AbortSignal.any([signal, AbortSignal.timeout(TIMEOUT_SECONDS * 1000)]),
    });
  } catch (error) {
    if (error.name === "TimeoutError") return buildFailure(`The server did not answer in ${TIMEOUT_SECONDS} seconds.`, true);
    return buildFailure("The server cannot be reached. Check that it is running, and retry.", true);
  }
  const body = (await response.json().catch(() => null)) ?? {};
  if (response.ok && body.adversarial === true) return { state: "adversarial", detail: ADVERSARIAL_DETAIL, heatMap: body.heat_map };
  if (response.ok && body.adversarial === false) return { state: "clean", detail: CLEAN_DETAIL, heatMap: body.heat_map };
  if (response.status === 401) {
    getElement("key-field").hidden = false;
    return buildFailure("The API key is missing or wrong. Enter it above, and retry.", true);
  }
  if ([413, 422].includes(response.status)) return buildFailure(body.detail ?? "The file is too large.", false);
  return buildFailure(`The server is busy or unavailable (status ${response.status}). Retry in a moment.`, true);
}

/** Start queued rows, and update the summary. */
function updatePage() {
  const selectRows = (state) => rows.filter((row) => row.state === state);
  for (const row of selectRows("queued").slice(0, MAX_CONCURRENT_REQUESTS - selectRows("scoring").length)) row.score();
  const counts = {
    adversarial: selectRows("adversarial").length,
    "not scored": selectRows("failed").length,
    clean: selectRows("clean").length,
    "in progress": selectRows("queued").length + selectRows("scoring").length,
  };
  const phrases = Object.entries(counts).flatMap(([label, count]) => (count ? [`${count} ${label}`] : []));
  getElement("summary").textContent = phrases.join(", ");
  getElement("retry-all").hidden = rows.filter((row) => row.canRetry).length < 2;
  getElement("clear").hidden = !rows.length;
}

function retryRows(selectedRows) {
  for (const row of selectedRows) {
    row.controller?.abort();
    row.setState("queued");
  }
  updatePage();
}

function addFiles(files) {
  const newRows = [...files].map((file) => new Row(file));
  const names = new Set(newRows.map((row) => row.file.name));
  for (const row of rows) if (names.has(row.file.name)) row.remove();
  rows = [...newRows, ...rows.filter((row) => !names.has(row.file.name))];
  getElement("rows").prepend(...newRows.map((row) => row.element));
  updatePage();
}

getElement("file").addEventListener("change", (event) => {
  addFiles(event.target.files);
  event.target.value = ""; // otherwise choosing the same file again fires no event
});
for (const type of ["dragover", "dragleave", "drop"]) {
  document.addEventListener(type, (event) => {
    event.preventDefault();
    getElement("drop").classList.toggle("active", type === "dragover");
    if (type === "drop") addFiles(event.dataTransfer.files);
  });
}
const retryAllRows = () => retryRows(rows.filter((row) => row.canRetry));
getElement("retry-all").addEventListener("click", retryAllRows);
getElement("key").addEventListener("keydown", (event) => event.key === "Enter" && retryAllRows());
getElement("clear").addEventListener("click", () => {
  for (const row of rows.splice(0)) row.remove();
  updatePage();
});
