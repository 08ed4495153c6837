// The time range that Lock and Download apply to.

const CLIP_SECONDS = 15; // before and after the current frame, unless a range is marked

class Clip {
  #marked = null; // { from, to, dated, isEvent }, where `from` and `to` are positions

  constructor(player) {
    this.player = player;
  }

  get isMarked() {
    return Boolean(this.#marked);
  }

  // Null in the live view, and while no footage is shown or marked.
  get range() {
    const { frame, isSeeking } = this.player;
    if (this.#marked || !frame || isSeeking) return this.#marked;
    return { from: offsetPosition(frame, -CLIP_SECONDS), to: offsetPosition(frame, CLIP_SECONDS), dated: frame.dated };
  }

  // The query parameters of `lock` and `export`. In the live view the server supplies the time.
  get parameters() {
    if (this.player.mode === "live") return { live: true };
    const { from, to } = this.range, { frame } = this.player;
    const eventPosition = frame && frame.at >= from.at && frame.at <= to.at ? frame : from;
    return { from: from.at, from_anchor: from.anchor, to: to.at, to_anchor: to.anchor, at: eventPosition.at, at_anchor: eventPosition.anchor };
  }

  get description() {
    if (this.player.mode === "live") return "Lock keeps the footage before and after now. Download takes the last 30 s.";
    const { range } = this;
    if (!range) return this.player.isSeeking ? "Seeking." : "Nothing is selected.";
    return `${formatDuration(range.to.at - range.from.at)} from ${formatTime(range.from.at, range.dated)}`;
  }

  markStart() {
    const { frame } = this.player, { to } = this.range;
    this.#marked = { from: offsetPosition(frame, 0), to: to.at > frame.at ? to : offsetPosition(frame, CLIP_SECONDS), dated: frame.dated };
  }

  markEnd() {
    const { frame } = this.player, to = offsetPosition(frame, frame.period), { from, dated } = this.range;
    this.#marked = from.at <= frame.at ? { from, to, dated } : { from: offsetPosition(frame, -CLIP_SECONDS), to, dated: frame.dated };
  }

  markEvent({ from, to, anchor, dated }) {
    this.#marked = { from: { at: from, anchor }, to: { at: to, anchor }, dated, isEvent: true };
  }

  // A seek outside an event's range clears that range. Manual marks persist, so that the other end can be marked.
  handleSeek(timestamp) {
    const marked = this.#marked;
    if (marked?.isEvent && (timestamp < marked.from.at || timestamp > marked.to.at)) this.reset();
  }

  reset() {
    this.#marked = null;
  }
}
