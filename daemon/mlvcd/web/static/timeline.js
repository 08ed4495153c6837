// The timeline canvas: a lane per camera with thumbnails, footage and activity, and a speed graph below the lanes.

const AXIS_HEIGHT = 34, THUMBNAIL_HEIGHT = 54, ACTIVITY_HEIGHT = 30, LANE_HEIGHT = THUMBNAIL_HEIGHT + ACTIVITY_HEIGHT + 10, SPEED_HEIGHT = 48;
const THUMBNAIL_WIDTH = 96, MAX_CACHED_THUMBNAILS = 600;
const MIN_VIEW_SECONDS = 5, MAX_VIEW_SECONDS = 200 * 365 * 86400;
const MOUSE_TOLERANCE_PIXELS = 2, TOUCH_TOLERANCE_PIXELS = 8; // hit-test margin around footage
const TICK_INTERVALS_SECONDS = [1, 2, 5, 10, 30, 60, 120, 300, 600, 1800, 3600, 10800, 21600, 43200, 86400];

class Timeline {
  from = 0;
  to = 1;
  cameras = [];
  events = [];
  view = { runs: {} };
  detail = { activity: {}, route: [], from: 0, to: 1 };
  getMarkers = () => ({}); // the playhead and the clip
  #thumbnails = new Map();
  #abortController = new AbortController();
  #debounceTimer;
  #isDrawScheduled = false;

  constructor(onPick, onLoad) {
    this.canvas = $("lanes");
    this.onLoad = onLoad;
    new ResizeObserver(() => this.scheduleDraw()).observe(this.canvas);
    this.#addPointerListeners(onPick);
  }

  get span() {
    return this.to - this.from;
  }

  #timeToX = (timestamp) => ((timestamp - this.from) / this.span) * this.canvas.clientWidth;
  #xToTime = (x) => this.from + (x / this.canvas.clientWidth) * this.span;

  setRange(from, to) {
    [this.from, this.to] = [from, to];
    this.scheduleDraw();
    this.#abortController.abort();
    clearTimeout(this.#debounceTimer);
    this.#debounceTimer = setTimeout(() => this.loadData(), 60);
  }

  // Called when the card is removed, because a different one may be inserted.
  clearData() {
    this.#abortController.abort();
    this.#thumbnails.clear();
    [this.view, this.detail] = [{ runs: {} }, { activity: {}, route: [], from: 0, to: 1 }];
  }

  centreOn(timestamp) {
    this.setRange(timestamp - this.span / 2, timestamp + this.span / 2);
  }

  zoomBy(factor, pivot = (this.from + this.to) / 2) {
    const scale = Math.min(MAX_VIEW_SECONDS, Math.max(MIN_VIEW_SECONDS, this.span * factor)) / this.span;
    this.setRange(pivot - (pivot - this.from) * scale, pivot + (this.to - pivot) * scale);
  }

  async loadData() {
    this.#abortController.abort();
    const { signal } = (this.#abortController = new AbortController());
    const range = { from: this.from, to: this.to };
    if (!this.cameras.length) return;
    try {
      this.view = await getJson("view", range, { signal });
      this.scheduleDraw();
      this.detail = { ...(await getJson("detail", range, { signal })), ...range };
      this.scheduleDraw();
      this.onLoad();
      // Thumbnails load sequentially, so that the player still gets a connection and the decoder.
      for (const { key, camera, at, to } of this.cameras.flatMap((camera) => this.#getThumbnailSlots(camera))) {
        if (this.#thumbnails.has(key)) continue;
        const image = await getImage("thumbnail", { camera, at, after: to - at }, { signal }).catch(() => signal.throwIfAborted());
        this.#thumbnails.set(key, image);
        if (this.#thumbnails.size > MAX_CACHED_THUMBNAILS) this.#thumbnails.delete(this.#thumbnails.keys().next().value);
        this.scheduleDraw();
      }
    } catch (error) {
      showError(error);
    }
  }

  // The slots are aligned to absolute time and not to the view, so that cached thumbnails stay valid after panning.
  #getThumbnailSlots(camera) {
    const slotSeconds = 2 ** (Math.round(4 * Math.log2((this.span * THUMBNAIL_WIDTH) / this.canvas.clientWidth)) / 4);
    const slots = [];
    for (let n = Math.floor(this.from / slotSeconds); n * slotSeconds < this.to; n++) {
      const [from, to] = [n * slotSeconds, (n + 1) * slotSeconds];
      const run = this.view.runs[camera]?.find((run) => run[0] < to && run[1] > from);
      if (run) slots.push({ key: `${camera} ${slotSeconds} ${n}`, camera, from, to, at: Math.max(from, run[0]) });
    }
    return slots;
  }

  #addPointerListeners(onPick) {
    const { canvas } = this, pointers = new Map();
    let dragDistance = 0;
    canvas.onpointerdown = (event) => {
      canvas.setPointerCapture(event.pointerId);
      pointers.set(event.pointerId, event.offsetX);
      dragDistance = pointers.size > 1 ? Infinity : 0;
    };
    canvas.onpointermove = ({ pointerId, offsetX }) => {
      if (!pointers.has(pointerId)) return;
      const previousX = pointers.get(pointerId), otherX = [...pointers].find(([id]) => id !== pointerId)?.[1];
      pointers.set(pointerId, offsetX);
      dragDistance += Math.abs(offsetX - previousX);
      if (otherX !== undefined) {
        this.zoomBy(Math.max(20, Math.abs(previousX - otherX)) / Math.max(20, Math.abs(offsetX - otherX)), this.#xToTime(otherX));
      } else if (dragDistance > 5) {
        const shift = this.#xToTime(previousX) - this.#xToTime(offsetX);
        this.setRange(this.from + shift, this.to + shift);
      }
    };
    canvas.onpointercancel = (event) => pointers.delete(event.pointerId);
    canvas.onpointerup = (event) => {
      if (!pointers.delete(event.pointerId) || dragDistance > 5) return;
      const pixels = event.pointerType === "touch" ? TOUCH_TOLERANCE_PIXELS : MOUSE_TOLERANCE_PIXELS;
      onPick(this.cameras[Math.floor((event.offsetY - AXIS_HEIGHT) / LANE_HEIGHT)], this.#xToTime(event.offsetX), this.#xToTime(pixels) - this.from);
    };
    canvas.onwheel = (event) => {
      event.preventDefault();
      this.zoomBy(Math.exp(Math.max(-100, Math.min(100, event.deltaY)) / 300), this.#xToTime(event.offsetX));
    };
  }

  scheduleDraw() {
    if (this.#isDrawScheduled) return;
    this.#isDrawScheduled = true;
    requestAnimationFrame(() => {
      this.#isDrawScheduled = false;
      const speeds = this.detail.route.filter((point) => point[3] !== null);
      const lanesBottom = AXIS_HEIGHT + LANE_HEIGHT * this.cameras.length, height = lanesBottom + (speeds.length ? SPEED_HEIGHT : 0);
      this.canvas.style.height = `${height}px`;
      const context = resetCanvas(this.canvas);
      if (!this.cameras.length) return;
      this.#drawAxis(context, height);
      this.cameras.forEach((camera, n) => this.#drawLane(context, camera, AXIS_HEIGHT + n * LANE_HEIGHT));
      if (speeds.length) this.#drawSpeed(context, speeds, lanesBottom);
      this.#drawMarkers(context, height);
    });
  }

  // Returns [left, width], clamped to the canvas and to a minimum visible width.
  #getPixelExtent(from, to) {
    const left = Math.max(-9, this.#timeToX(from));
    return [left, Math.max(1.5, Math.min(this.canvas.clientWidth + 9, this.#timeToX(to)) - left)];
  }

  #drawAxis(context, height) {
    const minStep = (this.span * 90) / this.canvas.clientWidth;
    const step = TICK_INTERVALS_SECONDS.find((tick) => tick >= minStep) ?? 86400 * Math.ceil(minStep / 86400);
    const zoneOffset = 60 * new Date(1000 * this.from).getTimezoneOffset();
    const runs = Object.values(this.view.runs).flat();
    if (runs.length && !runs.some((run) => run[3])) return;
    let lastDay;
    for (let at = Math.ceil((this.from - zoneOffset) / step) * step + zoneOffset; at < this.to; at += step) {
      const [day, timeOfDay] = formatTime(at + (step >= 86400 ? 43200 : 0)).split(" "), x = Math.round(this.#timeToX(at));
      context.fillStyle = getThemeColour("border");
      context.fillRect(x, 0, 1, height);
      context.fillStyle = getThemeColour("muted");
      if (day !== lastDay) context.fillText((lastDay = day), x + 4, 11);
      if (step < 86400) context.fillText(step < 60 ? timeOfDay : timeOfDay.slice(0, 5), x + 4, 25);
    }
  }

  #drawLane(context, camera, top) {
    const runs = this.view.runs[camera] ?? [], bottom = top + THUMBNAIL_HEIGHT + ACTIVITY_HEIGHT, footage = new Path2D();
    for (const [from, to] of runs) {
      const [left, width] = this.#getPixelExtent(from, to);
      footage.rect(left, top, width, THUMBNAIL_HEIGHT + ACTIVITY_HEIGHT);
    }
    context.fillStyle = getThemeColour("footage");
    context.fill(footage);
    context.save();
    context.clip(footage);
    for (const { key, from, to } of this.#getThumbnailSlots(camera)) {
      const image = this.#thumbnails.get(key);
      if (!image) continue;
      const slotWidth = this.#timeToX(to) - this.#timeToX(from) - 1, scale = Math.min(image.width / slotWidth, image.height / THUMBNAIL_HEIGHT);
      const cropOrigin = [(image.width - slotWidth * scale) / 2, (image.height - THUMBNAIL_HEIGHT * scale) / 2];
      context.drawImage(image, ...cropOrigin, slotWidth * scale, THUMBNAIL_HEIGHT * scale, this.#timeToX(from), top, slotWidth, THUMBNAIL_HEIGHT);
    }
    const activity = this.detail.activity[camera] ?? [], maxRate = Math.max(1, ...activity);
    const columnSeconds = (this.detail.to - this.detail.from) / activity.length;
    context.fillStyle = getThemeColour("activity");
    context.beginPath();
    activity.forEach((rate, n) => {
      const [left, width] = this.#getPixelExtent(this.detail.from + n * columnSeconds, this.detail.from + (n + 1) * columnSeconds);
      context.rect(left, bottom, width, (-(ACTIVITY_HEIGHT - 6) * rate) / maxRate);
    });
    context.fill();
    context.restore();
    for (const [from, to, isLocked, isDated] of runs) {
      const [left, width] = this.#getPixelExtent(from, to);
      context.fillStyle = getThemeColour("undated");
      if (!isDated) context.fillRect(left, bottom, width, 4);
      context.fillStyle = getThemeColour("locked");
      if (isLocked) context.fillRect(left, top + THUMBNAIL_HEIGHT, width, 4);
    }
    this.#drawLabel(context, camera, top);
  }

  #drawLabel(context, text, top) {
    context.fillStyle = "#000b";
    context.fillRect(0, top, context.measureText(text).width + 10, 18);
    context.fillStyle = getThemeColour("text");
    context.fillText(text, 5, top + 13);
  }

  #drawSpeed(context, speeds, top) {
    const maxSpeed = Math.max(1, ...speeds.map((point) => point[3]));
    drawPolyline(context, speeds, ([at, , , speed]) => [this.#timeToX(at), top + (SPEED_HEIGHT - 2) * (1 - speed / maxSpeed) + 1]);
    this.#drawLabel(context, `scale: 0 to ${speedUnit.format(maxSpeed)}`, top);
  }

  #drawMarkers(context, height) {
    const { at, clip } = this.getMarkers();
    context.fillStyle = getThemeColour("locked");
    for (const event of this.events) {
      const x = this.#timeToX(event.at);
      if (Math.abs(x) < 1e5) context.fill(new Path2D(`M${x} ${AXIS_HEIGHT + 3} l-6 -10 h12 z`));
    }
    if (clip) {
      const [left, width] = this.#getPixelExtent(...clip);
      context.fillStyle = "#ffffff22";
      if (clip[1] > this.from) context.fillRect(left, 0, width, height);
    }
    context.fillStyle = getThemeColour("text");
    if (at !== undefined) context.fillRect(this.#timeToX(at) - 1, 0, 2, height);
  }
}

// Draws a polyline through the GPS points, with a break at each gap in time.
function drawPolyline(context, points, project) {
  const intervals = points.slice(1).map((point, n) => point[0] - points[n][0]).sort((a, b) => a - b);
  const maxInterval = Math.max(10, 3 * (intervals[Math.floor(0.9 * intervals.length)] ?? 0));
  context.beginPath();
  points.forEach((point, n) => {
    context[n && point[0] - points[n - 1][0] <= maxInterval ? "lineTo" : "moveTo"](...project(point));
  });
  [context.strokeStyle, context.lineWidth, context.lineJoin] = [getThemeColour("speed"), 2, "round"];
  context.stroke();
}
