// Shared utilities. The server concatenates the scripts into one module. Timestamps are in seconds on the timeline.

const $ = (id) => document.getElementById(id);
const getThemeColour = (name) => getComputedStyle(document.body).getPropertyValue(`--${name}`);
const sleep = (seconds) => new Promise((resolve) => setTimeout(resolve, 1000 * seconds));
const token = new URLSearchParams(location.search).get("token");

function buildUrl(name, parameters = {}) {
  const entries = Object.entries(parameters).filter(([, value]) => value != null && value !== false);
  return `api/${name}?${new URLSearchParams([["token", token], ...entries])}`;
}

// A request may wait for a slow card, or for an idle core to decode on.
const STATUS_TIMEOUT_SECONDS = 5, REQUEST_TIMEOUT_SECONDS = 60;

// Resolves to `consume(response, restartTimer)`. The timeout also covers the body; a stream restarts it for each part.
async function sendRequest(name, parameters, consume, { signal, method, timeout = REQUEST_TIMEOUT_SECONDS } = {}) {
  const timeoutController = new AbortController();
  let timer;
  function restartTimer() {
    clearTimeout(timer);
    timer = setTimeout(() => timeoutController.abort(), 1000 * timeout);
  }
  restartTimer();
  try {
    const response = await fetch(buildUrl(name, parameters), { method, signal: AbortSignal.any([timeoutController.signal, signal ?? timeoutController.signal]) });
    if (!response.ok) throw new Error(await response.text());
    return await consume(response, restartTimer);
  } catch (error) {
    signal?.throwIfAborted();
    if (timeoutController.signal.aborted) throw new Error(`The request timed out after ${Math.round(timeout)} s.`);
    throw error instanceof TypeError ? new Error("The server is unreachable.") : error;
  } finally {
    clearTimeout(timer);
  }
}

const getJson = (name, parameters, options) => sendRequest(name, parameters, (response) => response.json(), options);
const postJson = (name, parameters) => getJson(name, parameters, { method: "POST" });
const getImage = (name, parameters, options) =>
  sendRequest(name, parameters, async (response) => createImageBitmap(await response.blob()), options);

let toastTimer;
function showToast(text, className = "") {
  Object.assign($("toast"), { textContent: text, className, hidden: false });
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => ($("toast").hidden = true), 8000);
}

function showError(error) {
  if (error.name !== "AbortError") showToast(error.message, "error");
}

// Skips the update if the text is unchanged, so that a screen reader does not announce it again.
function setText(id, text) {
  if ($(id).textContent !== text) $(id).textContent = text;
}

function createElement(tag, text, properties) {
  return Object.assign(document.createElement(tag), { textContent: text }, properties);
}

// Clears the canvas, sizes it in device pixels, and returns a context that is scaled to CSS pixels.
function resetCanvas(canvas) {
  canvas.width = canvas.clientWidth * devicePixelRatio;
  canvas.height = canvas.clientHeight * devicePixelRatio;
  const context = canvas.getContext("2d");
  context.scale(devicePixelRatio, devicePixelRatio);
  context.font = "12px system-ui, sans-serif";
  return context;
}

const padTwoDigits = (number) => String(number).padStart(2, "0");

function formatTime(timestamp, isDated = true) {
  const time = new Date(1000 * timestamp + 0.1);
  const date = [time.getFullYear(), time.getMonth() + 1, time.getDate()].map(padTwoDigits).join("-");
  const timeOfDay = [time.getHours(), time.getMinutes(), time.getSeconds()].map(padTwoDigits).join(":");
  return isDated ? `${date} ${timeOfDay}` : "date unknown";
}

function formatDuration(seconds) {
  const [unit, length] = [["days", 86400], ["h", 3600], ["min", 60]].find(([, l]) => seconds >= 2 * l) ?? ["s", 1];
  return `${+(seconds / length).toFixed(seconds < 10 * length ? 1 : 0)} ${unit}`;
}

function formatBytes(bytes) {
  const [unit, size] = [["TB", 1e12], ["GB", 1e9], ["MB", 1e6]].find(([, s]) => bytes >= s) ?? ["kB", 1e3];
  return `${+(bytes / size).toPrecision(3)} ${unit}`;
}

const speedUnit = {
  name: localStorage.getItem("unit") ?? (/-(US|GB)$/.test(navigator.language) ? "mph" : "km/h"),
  format(speed) {
    return `${Math.round(speed * (this.name === "mph" ? 3600 / 1609.344 : 3.6))} ${this.name}`;
  },
};
