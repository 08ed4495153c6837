// The entry point: connects the components, binds the controls, and polls the server.

const OVERVIEW_POLL_SECONDS = 3, STATUS_POLL_SECONDS = 2, INITIAL_VIEW_SECONDS = 3600, EVENT_PREROLL_SECONDS = 5, SKIP_SECONDS = 10;

let overview = { cameras: [], events: [] };
let status = null; // { recorder, fault }
const player = new Player(renderUi);
const clip = new Clip(player);
const timeline = new Timeline(
  (camera, at, tolerance) => seekCamera(camera ?? player.camera, { at }, { before: tolerance, after: Math.max(1, tolerance), reportsOffset: true }),
  renderUi,
);
timeline.getMarkers = () => ({ at: player.at, clip: clip.range && [clip.range.from.at, clip.range.to.at] });

function seekCamera(camera, position, options) {
  clip.handleSeek(position.at);
  player.seekTo(camera, position, options);
}

function openLiveView(camera) {
  clip.reset();
  player.startLiveView(camera, () => 1 / (status?.recorder?.cameras.find((entry) => entry.camera === camera)?.fps ?? 1));
}

function seekLatest(camera, options) {
  if (overview.newest == null) player.close();
  else seekCamera(camera, { at: overview.newest }, { before: SKIP_SECONDS, ...options });
}

function describePicture() {
  const { frame, mode, message, isSeeking } = player;
  if (mode === "live") return message ? "no live picture" : "live";
  if (!frame) return isSeeking ? "" : "no footage";
  return [formatTime(frame.at, frame.dated), frame.fix?.speed?.[speedUnit.name], frame.kind === "lost" && "damaged"].filter(Boolean).join(" · ");
}

function renderUi() {
  const { frame, mode, message, gap, at } = player, isLive = mode === "live";
  setText("timestamp", describePicture());
  setText("play", mode === "playing" ? "Pause" : "Play");
  setText("overlay-message", message ?? "");
  $("overlay").hidden = !message;
  for (const [side, title] of [["before", "Previous footage"], ["after", "Next footage"]]) {
    $(`gap-${side}`).hidden = !gap?.[side];
    if (gap?.[side]) setText(`gap-${side}`, `${title}: ${formatTime(gap[side].at, gap[side].dated)}`);
  }
  $("live-toggle").setAttribute("aria-pressed", isLive);
  $("live-toggle").hidden = !status?.recorder && !isLive;
  if ($("camera").value !== player.camera) $("camera").value = player.camera;
  setText("clip-description", clip.description);
  $("reset-clip").hidden = !clip.isMarked;
  for (const id of ["play", "step-back", "step-forward"]) $(id).disabled = !frame;
  for (const id of ["mark-start", "mark-end"]) $(id).disabled = !frame || player.isSeeking;
  for (const id of ["lock", "download"]) $(id).disabled = !isLive && !clip.range;
  $("pan-earlier").disabled = timeline.view.before == null;
  $("pan-later").disabled = timeline.view.after == null;
  // The view follows the playhead when that leaves it, but not after the user has panned away from the playhead.
  const isInView = (time) => time >= timeline.from && time <= timeline.to;
  if (at !== undefined && isInView(renderUi.previousAt) && !isInView(at)) timeline.centreOn(at);
  renderUi.previousAt = at;
  timeline.scheduleDraw();
  drawRoute(timeline.detail.route, frame?.fix, (time) => seekCamera(player.camera, { at: time }));
}

function zoomToRange(from, to) {
  const margin = Math.max(1, (to - from) / 30);
  timeline.setRange(from - margin, to + margin);
}

function openEvent(id) {
  const event = overview.events.find((event) => event.id === id);
  zoomToRange(event.from, event.to);
  clip.markEvent(event);
  const camera = event.cameras.includes(player.camera) ? player.camera : (event.cameras[0] ?? player.camera);
  const at = Math.max(event.from, event.at - EVENT_PREROLL_SECONDS);
  seekCamera(camera, { at, anchor: event.anchor }, { before: at - event.from, after: event.to - at, exact: at - event.from < EVENT_PREROLL_SECONDS });
}

async function unlockEvent(event) {
  if (!confirm(`Unlock event ${event.id}? Its footage may then be overwritten immediately.`)) return;
  await postJson("unlock", { event: event.id }).then(refreshOverview, showError);
}

function showCameras() {
  const knownNames = [...overview.cameras, ...(status?.recorder?.cameras ?? []).map((camera) => camera.camera)];
  const names = [...new Set(player.mode === "live" ? [...knownNames, player.camera] : knownNames)];
  if (names.join() !== [...$("camera").options].map((option) => option.value).join()) {
    $("camera").replaceChildren(...names.map((name) => new Option(name)));
  }
  $("camera").hidden = names.length < 2;
  if (!names.includes(player.camera) && !player.position) player.camera = names[0];
}

async function refreshStatus() {
  status = await getJson("status", {}, { timeout: STATUS_TIMEOUT_SECONDS }).catch((error) => ({
    fault: `${error.message.trim()} The recorder's state is unknown.`,
    isUnreachable: true,
  }));
  showCameras();
  showHealth(status, overview);
  renderUi();
}

async function refreshOverview() {
  const latest = await getJson("overview"), previous = overview;
  overview = latest;
  const { cameras, events, newest } = overview;
  [timeline.cameras, timeline.events] = [cameras, events];
  if (!cameras.length && previous.cameras.length) {
    timeline.clearData();
    clip.reset();
    if (player.mode !== "live") player.close();
  }
  showCameras();
  showHealth(status, overview);
  showEvents(overview, openEvent, unlockEvent);
  if (cameras.length && !previous.cameras.length) {
    const { runs } = await getJson("view", { from: newest - INITIAL_VIEW_SECONDS, to: newest });
    zoomToRange(Math.max(newest - INITIAL_VIEW_SECONDS, Math.min(...Object.values(runs).flat().map((run) => run[0]))), newest);
    const at = newest - SKIP_SECONDS, camera = cameras.find((name) => runs[name].some((run) => run[1] > at));
    if (player.mode !== "live") seekCamera(camera, { at }, { playing: false, after: SKIP_SECONDS });
  } else if (newest > timeline.to && previous.newest <= timeline.to && previous.newest >= timeline.from) {
    timeline.centreOn(newest - timeline.span / 3);
  } else if (JSON.stringify([newest, events]) !== JSON.stringify([previous.newest, previous.events])) {
    timeline.loadData();
  }
  renderUi();
}

const skipBy = (seconds) => player.position && seekCamera(player.camera, offsetPosition(player.position, seconds), { playing: player.mode === "playing" });
const seekToGapEdge = (side) => seekCamera(player.camera, player.gap[side], { playing: false, pinned: true });
const zoomTimeline = (factor) => timeline.zoomBy(factor, player.at > timeline.from && player.at < timeline.to ? player.at : undefined);

const actions = {
  play: () => player.togglePlayback(),
  "step-back": () => player.stepFrame(-1),
  "step-forward": () => player.stepFrame(1),
  "live-toggle": () => (player.mode === "live" ? seekLatest(player.camera, { playing: false }) : openLiveView(player.camera)),
  "gap-before": () => seekToGapEdge("before"),
  "gap-after": () => seekToGapEdge("after"),
  "pan-earlier": () => timeline.centreOn(timeline.view.before - 0.4 * timeline.span),
  "pan-later": () => timeline.centreOn(timeline.view.after + 0.4 * timeline.span),
  "zoom-in": () => zoomTimeline(1 / 3),
  "zoom-out": () => zoomTimeline(3),
  "zoom-all": () => overview.cameras.length && zoomToRange(overview.from, overview.to),
  "mark-start": () => clip.markStart(),
  "mark-end": () => clip.markEnd(),
  "reset-clip": () => clip.reset(),
  async lock() {
    const { event } = await postJson("lock", { ...clip.parameters, label: $("label").value });
    showToast(`Locked as event ${event}.`);
    $("label").value = "";
    await refreshOverview();
  },
  async download() {
    const options = { burn: $("burn-captions").checked, speed: $("gps-captions").checked && speedUnit.name };
    await trackExport(await postJson("export", { ...clip.parameters, camera: player.camera, kind: $("export-format").value, ...options }));
  },
  "cancel-export": () => postJson("cancel"),
  "speed-unit"() {
    localStorage.setItem("unit", (speedUnit.name = speedUnit.name === "mph" ? "km/h" : "mph"));
  },
};
for (const [id, action] of Object.entries(actions)) $(id).onclick = () => Promise.resolve(action()).catch(showError).finally(renderUi);

$("export-format").onchange = () => ($("mp4-options").hidden = $("export-format").value !== "mp4");
$("camera").onchange = ({ target: { value } }) => {
  if (player.mode === "live") openLiveView(value);
  else if (player.position) seekCamera(value, player.position, { playing: player.mode === "playing" });
  else player.camera = value;
};
$("seek-time").onchange = ({ target: { value } }) => {
  const at = new Date(value) / 1000;
  if (!(at > 1e9 && at < 1e10)) return; // the year is still being typed
  timeline.centreOn(at);
  seekCamera(player.camera, { at }, { playing: false, exact: true, dated: true });
};

const keyBindings = { " ": actions.play, ",": actions["step-back"], ".": actions["step-forward"], ArrowLeft: () => skipBy(-SKIP_SECONDS), ArrowRight: () => skipBy(SKIP_SECONDS) };
document.onkeydown = (event) => {
  const isTyping = event.target.matches(event.key === " " ? "input, select, button" : "input, select");
  if (isTyping || event.altKey || event.ctrlKey || event.metaKey || !keyBindings[event.key]) return;
  event.preventDefault();
  keyBindings[event.key]();
};

getJson("progress").then((job) => job && !job.finished && trackExport(job)).catch(showError);

// A hidden page does not poll, so its status is stale when it becomes visible.
document.onvisibilitychange = () => {
  if (document.hidden) return;
  showHealth((status = null), overview);
  refreshStatus();
};

async function startPolling(refreshData, intervalSeconds) {
  for (;;) {
    if (!document.hidden || !overview.store) await refreshData().catch((error) => status?.isUnreachable || showError(error));
    await sleep(intervalSeconds);
  }
}

renderUi();
startPolling(refreshStatus, STATUS_POLL_SECONDS);
startPolling(refreshOverview, OVERVIEW_POLL_SECONDS);
