// The health, events, route and export panels. User input is inserted as text, never as HTML.

function describeCamera({ camera, state, fault }, recorder) {
  if (fault) return [`${camera}: ${fault}`, "error"];
  if (state === "ended") return [`${camera}: ended, not recording`, "error"];
  if (recorder.state === "stopping") return [`${camera}: stopping`, "error"];
  return state === "recording" ? [`${camera}: ${recorder.parked ? "parked" : state}`, "ok"] : [`${camera}: ${state}`];
}

// `status` is null until the server has responded. Only a recorder reports the store's limits.
function showHealth(status, overview) {
  const items = [], recorder = status?.recorder, space = recorder?.space;
  const addItem = (text, className = "") => items.push(createElement("li", text, { className }));
  if (!status) addItem("connecting");
  else if (!recorder) addItem(status.fault ?? "no recorder", status.fault ? "error" : "");
  for (const camera of recorder?.cameras ?? []) addItem(...describeCamera(camera, recorder));
  if (overview.fault && !recorder?.cameras.some((camera) => camera.fault)) addItem(overview.fault, "error");
  if (recorder) {
    const dropped = recorder.cameras.reduce((sum, camera) => sum + camera.dropped, 0);
    const frames = recorder.cameras.reduce((sum, camera) => sum + camera.frames, 0);
    if (dropped > frames / 100) addItem(`${Math.round((100 * dropped) / frames)}% of frames dropped`, "error");
    if (!recorder.time) addItem("the clock is not set", "error");
    if (recorder.gps) addItem(recorder.gps.fix ? "GPS fix" : "no GPS fix");
    if (recorder.backend) addItem(recorder.backend === "cpu" ? "on the CPU" : "on the NPU");
    for (const warning of [...recorder.warnings, recorder.gave_up]) if (warning) addItem(warning, "error");
  }
  if (overview.seconds != null) {
    const size = space ? `${formatBytes(space.stored_bytes)} of ${formatBytes(space.room_bytes)}` : formatBytes(overview.bytes);
    addItem(`${formatDuration(overview.seconds)} of footage, ${size}`);
    if (space?.stored_bytes > 0.94 * space?.room_bytes) addItem("full: the oldest footage is being overwritten");
    else if (space && overview.bytes_per_second && recorder.state === "recording") {
      addItem(`${formatDuration((space.room_bytes - space.stored_bytes) / overview.bytes_per_second)} left until overwriting`);
    }
  }
  const cacheKey = items.map((item) => item.outerHTML).join();
  if (cacheKey !== showHealth.cacheKey) $("health").replaceChildren(...items);
  showHealth.cacheKey = cacheKey;
}

function showEvents({ events, fault }, onOpen, onUnlock) {
  setText("events-placeholder", fault ? "The store cannot be read, so its events are unknown." : events.length ? "" : "Nothing is locked.");
  const cacheKey = JSON.stringify(events.map(({ id, label, at, dated }) => [id, label, Math.round(at), dated]));
  if (cacheKey === showEvents.cacheKey) return;
  showEvents.cacheKey = cacheKey;
  $("events").replaceChildren(
    ...[...events].reverse().map((event) => {
      const openButton = createElement("button", `${event.id} · ${event.label ?? event.trigger}`, { onclick: () => onOpen(event.id) });
      openButton.append(createElement("small", `${formatTime(event.at, event.dated)} · ${event.trigger}`));
      const item = createElement("li", "");
      item.append(openButton, createElement("button", "Unlock", { onclick: () => onUnlock(event) }));
      return item;
    }),
  );
}

// There are no map tiles, so that the page works offline and leaks no location to a third party.
// `route` is subsampled for the view; `fix` is the GPS fix of the displayed frame.
function drawRoute(route, fix, onPick) {
  $("route-panel").hidden = !route.length;
  $("speed-unit").textContent = speedUnit.name;
  if (!route.length) return;
  const canvas = $("route"), context = resetCanvas(canvas), [, , originLongitude] = route[0];
  const longitudeScale = Math.cos((route[0][1] * Math.PI) / 180), metresPerDegree = 111320;
  const toMetres = ([, latitude, longitude]) =>
    [(((longitude - originLongitude + 540) % 360) - 180) * longitudeScale * metresPerDegree, -latitude * metresPerDegree];
  const [xs, ys] = [0, 1].map((axis) => route.map((point) => toMetres(point)[axis]));
  const [left, right, top, bottom] = [Math.min(...xs), Math.max(...xs), Math.min(...ys), Math.max(...ys)];
  const scale = Math.min(2, (canvas.clientWidth - 20) / (right - left), (canvas.clientHeight - 30) / (bottom - top));
  const project = (point) => {
    const [x, y] = toMetres(point);
    return [canvas.clientWidth / 2 + (x - (left + right) / 2) * scale, canvas.clientHeight / 2 - 6 + (y - (top + bottom) / 2) * scale];
  };
  drawPolyline(context, route, project);
  const scaleBarMetres = 10 ** Math.floor(Math.log10(100 / scale));
  context.fillStyle = getThemeColour("muted");
  context.fillRect(0, canvas.clientHeight - 2, scaleBarMetres * scale, 2);
  context.fillText(scaleBarMetres >= 1000 ? `${scaleBarMetres / 1000} km` : `${scaleBarMetres} m`, 0, canvas.clientHeight - 6);
  const currentPoint = fix && [null, fix.latitude, fix.longitude];
  if (currentPoint) {
    context.textAlign = "right";
    context.fillText(`${currentPoint[1].toFixed(5)}, ${currentPoint[2].toFixed(5)}`, canvas.clientWidth, canvas.clientHeight - 2);
    context.fillStyle = getThemeColour("text");
    context.beginPath();
    context.arc(...project(currentPoint), 5, 0, 2 * Math.PI);
    context.fill();
  }
  canvas.onclick = ({ offsetX, offsetY }) => {
    const getDistance = (point) => Math.hypot(project(point)[0] - offsetX, project(point)[1] - offsetY);
    onPick(route.reduce((a, b) => (getDistance(b) < getDistance(a) ? b : a))[0]);
  };
}

// Polls an export job and downloads its file. The job may have been started before the page was loaded.
async function trackExport(initialJob) {
  $("export-result").replaceChildren();
  $("export-status").hidden = false;
  try {
    let job = initialJob;
    for (; job?.id === initialJob.id && !job.finished; job = await getJson("progress")) {
      $("progress").value = job.share;
      await sleep(0.2);
    }
    if (job?.id !== initialJob.id) return;
    if (job.error) throw new Error(job.error);
    const link = createElement("a", job.name, { href: buildUrl("download", { id: job.id }), download: job.name });
    $("export-result").append(link, ...job.notes.flatMap((note) => [createElement("br"), note]));
    link.click();
  } finally {
    $("export-status").hidden = true;
  }
}
