// Plays footage, which arrives as one stream of JPEG frames per GOP, and shows the live view.

const LIVE_POLL_INTERVAL_SECONDS = 0.1;
const LIVE_MAX_AGE_SECONDS = 2; // in addition to one frame period; an older picture is removed
const MIN_REPORTED_GAP_SECONDS = 1;
const MAX_PREROLL_SECONDS = 5; // from a keyframe to the requested timestamp
const MAX_HISTORY_FRAMES = 300; // for stepping backwards

// Yields the parts of a frame stream. Each is a line of JSON, followed by the number of bytes in its `bytes` field.
async function* readParts(response) {
  const reader = response.body.getReader();
  let buffer = new Uint8Array(), fields = null;
  for (;;) {
    const end = fields ? -1 : buffer.indexOf(10);
    if (end >= 0) {
      fields = JSON.parse(new TextDecoder().decode(buffer.subarray(0, end)));
      buffer = buffer.subarray(end + 1);
    } else if (fields && buffer.length >= fields.bytes) {
      yield { ...fields, jpeg: fields.bytes ? new Blob([buffer.subarray(0, fields.bytes)]) : null };
      buffer = buffer.subarray(fields.bytes);
      fields = null;
    } else {
      const { value, done } = await reader.read();
      if (done) return;
      const concatenated = new Uint8Array(buffer.length + value.length);
      concatenated.set(buffer);
      concatenated.set(value, buffer.length);
      buffer = concatenated;
    }
  }
}

// Buffers the frames of one GOP, which are played while the rest is downloaded.
class GopBuffer {
  frames = [];

  constructor(parameters, signal) {
    const header = Promise.withResolvers();
    this.ready = header.promise;
    this.ready.catch(() => {}); // the caller that awaits `ready` handles the error
    const receiveParts = async (response, restartTimer) => {
      for await (const part of readParts(response)) {
        restartTimer();
        if (this.header) this.frames.push({ ...this.header, ...part });
        else header.resolve((this.header = part));
      }
      if (!this.header) throw new Error("The server sent no frames.");
    };
    sendRequest("frames", parameters, receiveParts, { signal })
      .catch((error) => header.reject((this.error = error)))
      .finally(() => (this.isComplete = true));
  }

  async takeFrame() {
    while (!this.frames.length && !this.isComplete) await sleep(0.004);
    if (!this.frames.length && this.error) throw this.error;
    return this.frames.shift();
  }
}

class Player {
  camera = null;
  frame = null; // the displayed frame
  mode = "paused"; // or "playing", or "live"
  target = null; // { at, anchor } of the last seek
  isSeeking = false; // the frame for `target` is not shown yet
  gap = null; // { before, after }, if `target` has no footage
  message = null; // why there is no picture
  #abortController = new AbortController();
  #history = [];
  #replayStack = []; // frames to replay after stepping backwards
  #pendingSteps = 0;
  #hasEnded = true;

  constructor(onChange) {
    this.onChange = onChange;
  }

  // Undefined in the live view, which has no position on the timeline.
  get position() {
    return this.frame ?? this.target ?? undefined;
  }

  get at() {
    return this.position?.at;
  }

  #resetPlayback(camera, mode, target = null) {
    this.#abortController.abort();
    this.#abortController = new AbortController();
    if (camera !== this.camera || !target || !this.frame) this.#clearPicture(null);
    [this.camera, this.mode, this.#history, this.#replayStack, this.#pendingSteps] = [camera, mode, [], [], 0];
    [this.target, this.isSeeking, this.gap, this.#hasEnded] = [target, Boolean(target), null, !target];
    this.onChange();
    return this.#abortController.signal;
  }

  #clearPicture(message) {
    const canvas = $("frame-canvas");
    canvas.getContext("2d").clearRect(0, 0, canvas.width, canvas.height);
    [this.frame, this.message] = [null, message];
  }

  close() {
    this.#resetPlayback(this.camera, "paused");
  }

  #drawImage(image) {
    const canvas = $("frame-canvas");
    if (canvas.width !== image.width || canvas.height !== image.height) {
      [canvas.width, canvas.height] = [image.width, image.height];
    }
    canvas.getContext("2d").drawImage(image, 0, 0);
    image.close();
  }

  async #showFrame(frame, signal) {
    const image = frame.jpeg && frame.jpeg !== this.frame?.jpeg && (await createImageBitmap(frame.jpeg));
    signal.throwIfAborted();
    if (image) this.#drawImage(image);
    frame.jpeg ??= this.frame?.jpeg;
    [this.frame, this.isSeeking] = [frame, Boolean(frame.preview)];
    this.onChange();
  }

  async *#streamFrames(parameters, signal) {
    let gop = new GopBuffer(parameters, signal);
    while (gop) {
      await gop.ready;
      if (gop.header.gap) return yield gop.header;
      const nextPosition = gop.header.next;
      let nextGop = null, frameCount = 0;
      const prefetch = () => (nextGop ??= nextPosition && new GopBuffer({ ...nextPosition, camera: parameters.camera, exact: true }, signal));
      for (let frame; (frame = await gop.takeFrame()); ) {
        // A server with enough cores decodes the next GOP in parallel, after the first 10 frames of this one.
        const canPrefetch = gop.isComplete || (gop.header.parallel && ++frameCount > 10);
        if (canPrefetch && this.mode === "playing") prefetch();
        yield frame;
      }
      gop = prefetch();
    }
  }

  // Unless `exact` is set, playback starts at the keyframe before `at`, which is faster. If there is no footage within
  // `before` or `after` seconds of `at`, the player shows a gap. The remaining options are sent as query parameters.
  async seekTo(camera, { at, anchor }, { playing = true, reportsOffset = false, ...options } = {}) {
    const signal = this.#resetPlayback(camera, playing ? "playing" : "paused", { at, anchor });
    const frames = this.#streamFrames({ camera, at, at_anchor: anchor, ...options }, signal);
    let presentationTime = 0;
    this.#pendingSteps = 1;
    try {
      for (;;) {
        while (this.mode !== "playing" && !this.#pendingSteps && !signal.aborted) await sleep(0.02);
        signal.throwIfAborted();
        const frame = this.#replayStack.pop() ?? (await frames.next()).value;
        signal.throwIfAborted();
        if (!frame && this.isSeeking) throw new Error("No picture could be decoded at this time.");
        if (!frame) break;
        if (frame.gap) {
          if (!this.isSeeking) this.target = { at: this.frame.at + this.frame.period }; // deleted by retention during playback
          this.gap = frame.gap;
          const isDated = options.dated || Object.values(frame.gap).some((side) => side?.dated);
          this.#clearPicture(`${camera} has no footage at ${isDated ? formatTime(this.target.at) : "this position"}.`);
          break;
        }
        if (!this.#pendingSteps) await sleep(Math.min(1, presentationTime - performance.now() / 1000));
        const previous = this.#history.at(-1);
        await this.#showFrame(frame, signal);
        if (frame.preview) continue;
        if (previous) reportSkippedGap(previous, frame);
        else if (reportsOffset && Math.abs(frame.at - at) > MAX_PREROLL_SECONDS + frame.period) {
          showToast(`No footage at that time. Showing the nearest: ${formatTime(frame.at, frame.dated)}.`);
        }
        // After a decoder stall, playback resumes at normal speed and does not catch up.
        presentationTime = Math.max(presentationTime, performance.now() / 1000 - 0.02) + frame.period;
        this.#pendingSteps = 0;
        this.#history.push(frame);
        if (this.#history.length > MAX_HISTORY_FRAMES) this.#history.shift();
      }
    } catch (error) {
      if (signal.aborted) return;
      if (this.#history.length) showError(error);
      else this.#clearPicture(error.message);
    }
    if (!signal.aborted) {
      [this.mode, this.#hasEnded, this.isSeeking] = ["paused", true, false];
      this.onChange();
    }
  }

  togglePlayback() {
    if (this.mode === "playing") {
      this.mode = "paused";
      this.onChange();
    } else if (!this.#hasEnded && this.mode === "paused") {
      this.mode = "playing";
      this.onChange();
    } else if (this.frame) {
      this.seekTo(this.camera, this.frame, { pinned: true });
    }
  }

  stepFrame(direction) {
    const { frame } = this;
    if (!frame || this.mode === "live") return;
    this.mode = "paused";
    if (direction > 0 && !this.#hasEnded) {
      this.#pendingSteps = 1;
    } else if (direction < 0 && !this.#hasEnded && this.#history.length > 1) {
      this.#replayStack.push(this.#history.pop());
      this.#showFrame(this.#history.at(-1), this.#abortController.signal).catch(showError);
    } else {
      const position = offsetPosition(frame, (direction - 0.25) * frame.period);
      this.seekTo(this.camera, position, { playing: false, exact: true, after: 2 * frame.period });
    }
  }

  // `getPeriod` returns the camera's frame period in seconds.
  async startLiveView(camera, getPeriod) {
    const signal = this.#resetPlayback(camera, "live");
    const showFailure = (message) => {
      if (signal.aborted) return;
      this.#clearPicture(message);
      this.onChange();
    };
    let expiryTimer;
    showFailure(`Waiting for a picture from ${camera}.`);
    while (!signal.aborted) {
      const pollDelay = sleep(document.hidden ? 2 : LIVE_POLL_INTERVAL_SECONDS);
      try {
        const image = await getImage("live", { camera }, { signal, timeout: 3 * STATUS_TIMEOUT_SECONDS + getPeriod() });
        signal.throwIfAborted();
        this.#drawImage(image);
        clearTimeout(expiryTimer);
        const message = `No picture from ${camera} since ${formatTime(Date.now() / 1000)}.`;
        expiryTimer = setTimeout(showFailure, 1000 * (LIVE_MAX_AGE_SECONDS + getPeriod()), message);
        if (this.message) {
          this.message = null;
          this.onChange();
        }
      } catch (error) {
        clearTimeout(expiryTimer);
        showFailure(error.message);
        await sleep(1);
      }
      await pollDelay;
    }
  }
}

// A position is { at, anchor }. The anchor lets the server find the footage after its timestamps have changed.
const offsetPosition = ({ at, anchor }, seconds) => ({ at: at + seconds, anchor });

function reportSkippedGap(previous, frame) {
  const seconds = frame.at - previous.at - previous.period;
  if (!previous.dated || !frame.dated) {
    if (seconds > MIN_REPORTED_GAP_SECONDS / 2) showToast("Skipped a gap in the footage.");
  } else if (seconds > MIN_REPORTED_GAP_SECONDS) {
    showToast(`Skipped ${formatDuration(seconds)} without footage.`);
  }
}
