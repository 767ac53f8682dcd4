
const stageColour = (stage) => `--stage-${stage % 8}`;
const ENDINGS = {
  committed: "committed",
  running: "running",
  failed: "failed",
  lost: "cut off",
  released: "handed back",
  beaten: "beaten by another attempt",
};

class Brushes {
  constructor(canvas, width, height) {
    const scale = devicePixelRatio;
    Object.assign(canvas, { width: width * scale, height: height * scale });
    this.context = canvas.getContext("2d");
    this.context.scale(scale, scale);
    this.context.font = "11px system-ui, sans-serif";
    this.context.textBaseline = "middle";
    this.colours = {};
  }

  colour(name) {
    return (this.colours[name] ??= getComputedStyle(document.body).getPropertyValue(name));
  }

  box(colour, x, y, width, height) {
    this.context.fillStyle = this.colour(colour);
    this.context.fillRect(x, y, width, height);
  }

  text(colour, text, x, y, align = "left") {
    Object.assign(this.context, { fillStyle: this.colour(colour), textAlign: align });
    this.context.fillText(text, x, y);
  }

  strokes(colour, ...lines) {
    Object.assign(this.context, { strokeStyle: this.colour(colour), lineWidth: 2 });
    this.context.beginPath();
    for (const [x, y, toX, toY] of lines) {
      this.context.moveTo(x, y);
      this.context.lineTo(toX, toY);
    }
    this.context.stroke();
  }

  attempt({ stage, outcome, backup }, x, y, width, height) {
    const bad = outcome === "failed" || outcome === "lost";
    const idle = outcome === "beaten" || outcome === "released";
    this.context.globalAlpha = outcome === "running" ? 0.5 : 1;
    [width, height] = [Math.max(width, bad ? 4 : 0.75), Math.max(height, bad ? 4 : 0)];
    this.box(bad ? "--failed" : idle ? "--wasted" : stageColour(stage), x, y, width, height);
    this.context.globalAlpha = 1;
    if (outcome === "lost") this.box("--card", x + 1.5, y + 1.5, width - 3, height - 3);
    if (backup) this.box("--ink", x, y + height * 0.4, width, height * 0.2);
  }

  join(x, y, size) {
    this.strokes("--succeeded", [x - size, y - size, x, y], [x, y, x - size, y + size]);
  }

  death(x, y, size) {
    const [top, bottom, right] = [y - size, y + size, x + 2 * size];
    this.strokes("--failed", [x, top, right, bottom], [x, bottom, right, top]);
  }
}

// Attempts by worker, on a canvas, which draws 50,000 as readily as 50.
class Timeline {
  static LABELS = 170;
  static NARROW = 600;
  static AXIS = 22;

  constructor() {
    this.canvas = element("canvas", { role: "img", ariaLabel: "Attempts by worker over time" });
    this.tip = element("div", { className: "tip", hidden: true });
    this.brush = element("div", { className: "brush", hidden: true });
    this.legend = element("div", { className: "legend muted" });
    this.zoomOut = element("button", { hidden: true, onclick: () => this.zoomTo(null) }, "Zoom out");
    this.plot = element("div", { className: "plot" }, this.canvas, this.brush, this.tip);
    this.zoom = this.dragFrom = null;
    this.canvas.onpointerdown = (event) => (this.dragFrom = event.offsetX);
    this.canvas.onpointermove = (event) => this.point(event);
    this.canvas.onpointerup = (event) => this.release(event);
    this.canvas.onpointercancel = () => this.clear();
    // A finger leaves as soon as it lifts, and its tip must stay.
    this.canvas.onpointerleave = (event) => {
      if (event.pointerType === "touch") return;
      this.release(event);
      this.clear();
    };
    this.canvas.ondblclick = () => this.zoomTo(null);
  }

  show({ seconds, workers, bars }, stages) {
    Object.assign(this, { seconds: Math.max(seconds, 0.001), workers, stages });
    this.bars = bars.map(([worker, lane, start, stop, stage, number, outcome, backup, path]) => (
      { worker, lane, start, stop, stage, number, outcome, backup, path }
    ));
    // Trouble is drawn last, so that no crowd of commits can hide it.
    this.bars.sort((a, b) => (b.outcome === "committed") - (a.outcome === "committed"));
    this.layOut();
    this.draw();
  }

  // A narrow screen has no room beside the lanes, so a worker's name goes above them.
  layOut() {
    const narrow = this.plot.clientWidth < Timeline.NARROW;
    [this.left, this.right] = narrow ? [10, 24] : [Timeline.LABELS, 44];
    this.heading = narrow && this.workers.length <= 30 ? 16 : 0;
    const lanes = this.workers.reduce((sum, worker) => sum + worker.lanes + 0.5, 0);
    this.laneHeight = Math.min(Math.max(720 / lanes, 0.5), narrow ? 24 : 16);
    this.height = Timeline.AXIS;
    this.tops = this.workers.map(({ lanes }) => {
      const top = this.height + this.heading + this.laneHeight / 4;
      this.height += this.heading + (lanes + 0.5) * this.laneHeight;
      return top;
    });
  }

  get span() {
    return this.zoom ?? [0, this.seconds];
  }

  x(seconds) {
    const [from, to] = this.span;
    return this.left + ((seconds - from) / (to - from)) * this.width;
  }

  secondsAt(x) {
    const [from, to] = this.span;
    return from + Math.min(Math.max((x - this.left) / this.width, 0), 1) * (to - from);
  }

  draw() {
    this.width = Math.max(this.plot.clientWidth - this.left - this.right, 1);
    this.canvas.style.height = `${this.height}px`;
    const paint = new Brushes(this.canvas, this.plot.clientWidth, this.height);
    const [from, to] = this.span;
    const extent = (start, stop) => {
      const left = this.x(Math.max(start, from));
      return [left, Math.max(this.x(Math.min(stop, to)) - left, 0)];
    };
    this.workers.forEach(({ joined, until, lanes }, number) => {
      const [left, width] = extent(joined, until);
      paint.box("--band", left, this.tops[number] - 1, width, lanes * this.laneHeight + 1);
    });
    this.drawAxis(paint);
    const height = this.laneHeight - (this.laneHeight > 4);
    for (const bar of this.bars) {
      if (bar.stop < from || bar.start > to) continue;
      const [left, width] = extent(bar.start, bar.stop);
      const top = this.tops[bar.worker] + bar.lane * this.laneHeight;
      paint.attempt(bar, left, top, width - (width > 3), height);
    }
    this.drawWorkers(paint);
    this.drawLegend();
  }

  drawAxis(paint) {
    const [from, to] = this.span;
    const rough = ((to - from) * 80) / this.width;
    const [unit, name] = rough > 3600 ? [3600, "h"] : rough > 60 ? [60, "min"] : [1, "s"];
    const power = 10 ** Math.floor(Math.log10(rough / unit));
    const step = [1, 2, 5, 10].find((times) => times * power * unit >= rough) * power;
    for (let tick = Math.ceil(from / unit / step); tick * step * unit <= to; tick++) {
      const x = this.x(tick * step * unit);
      paint.box("--rule", x, Timeline.AXIS - 4, 1, this.height);
      paint.text("--muted", `${+(tick * step).toFixed(4)} ${name}`, x, 8, "center");
    }
  }

  drawWorkers(paint) {
    const [from, to] = this.span;
    let labelled = 0;
    this.workers.forEach(({ id, joined, until, fate, lanes }, number) => {
      const height = lanes * this.laneHeight;
      const [middle, size] = [this.tops[number] + height / 2, Math.min(Math.max(height / 2, 2), 5)];
      if (this.heading) {
        paint.text("--muted", id, this.left, this.tops[number] - this.heading / 2 - 1);
      } else if (this.left === Timeline.LABELS && middle > labelled + 12) {
        paint.text("--muted", id.length > 23 ? `…${id.slice(-22)}` : id, 0, (labelled = middle));
      }
      if (joined > from && joined <= to && this.x(joined) > this.left + 4) {
        paint.join(this.x(joined) - 3, middle, size);
      }
      if (fate === "stayed" || until < from || until > to) return;
      if (fate === "died") paint.death(this.x(until) + 8, middle, size);
      else if (height > 8) paint.text("--muted", "left", this.x(until) + 6, middle);
    });
  }

  drawLegend() {
    const key = (label, draw) => {
      const canvas = element("canvas");
      draw(new Brushes(canvas, 18, 12));
      return element("span", {}, canvas, label);
    };
    const sample = (label, bar) => key(label, (paint) => paint.attempt(bar, 0, 0, 18, 12));
    const outcomes = new Set(this.bars.map((bar) => bar.outcome));
    outcomes.delete("committed");
    const keys = [
      ...this.stages.map(({ name }, stage) => sample(name, { stage })),
      ...[...outcomes].sort().map((outcome) => sample(ENDINGS[outcome], { stage: 0, outcome })),
      this.bars.some((bar) => bar.backup) && sample("backup", { stage: 0, backup: true }),
      this.workers[1] && key("joined", (paint) => paint.join(12, 6, 5)),
      this.workers.some(({ fate }) => fate === "died") && key("died", (paint) => paint.death(4, 6, 5)),
    ];
    const drawn = keys.filter(Boolean);
    const same = drawn.map((each) => each.textContent).join("") === this.legend.textContent;
    if (!same) return this.legend.replaceChildren(...drawn);
    // The colours may have changed. The words stay, as they may be selected.
    drawn.forEach((each, n) => this.legend.children[n].firstChild.replaceWith(each.firstChild));
  }

  barAt(x, y, reach) {
    const [earliest, latest] = [this.secondsAt(x - reach), this.secondsAt(x + reach)];
    return this.bars.findLast((bar) => {
      const depth = y - this.tops[bar.worker] - bar.lane * this.laneHeight;
      return depth >= 0 && depth < this.laneHeight && bar.start <= latest && bar.stop >= earliest;
    });
  }

  point({ offsetX: x, offsetY: y, pointerType }) {
    const dragging = this.dragFrom !== null;
    const near = () => this.barAt(x, y, 0) ?? this.barAt(x, y, pointerType === "touch" ? 12 : 2);
    const bar = !dragging && x >= this.left && near();
    [this.brush.hidden, this.tip.hidden] = [!dragging, !bar];
    if (dragging) {
      const [left, width] = [Math.min(x, this.dragFrom), Math.abs(x - this.dragFrom)];
      Object.assign(this.brush.style, { left: `${left}px`, width: `${width}px` });
    } else if (bar) {
      this.tip.textContent = [
        `${bar.number < 0 ? "The planning" : `Task ${[bar.number, ...bar.path].join(".")}`} of stage ${this.stages[bar.stage].name}`,
        `${bar.backup ? "backup, " : ""}${ENDINGS[bar.outcome]}, ${(bar.stop - bar.start).toFixed(2)} s`,
        this.workers[bar.worker].id,
      ].join("\n");
      const left = Math.max(Math.min(x + 12, this.plot.clientWidth - this.tip.offsetWidth), 0);
      Object.assign(this.tip.style, { left: `${left}px`, top: `${y + 14}px` });
    }
  }

  release(event) {
    const [from, to] = [this.dragFrom ?? event.offsetX, event.offsetX];
    const ends = [from, to].map((at) => this.secondsAt(at)).sort((a, b) => a - b);
    this.clear();
    if (Math.abs(to - from) > 10 && ends[1] - ends[0] > 0.001) this.zoomTo(ends);
    else this.point(event);
  }

  clear() {
    [this.dragFrom, this.brush.hidden, this.tip.hidden] = [null, true, true];
  }

  zoomTo(span) {
    [this.zoom, this.zoomOut.hidden] = [span, !span];
    this.draw();
  }
}
