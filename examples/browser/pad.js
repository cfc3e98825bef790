// A canvas to draw on.
export const SIDE = 32; // of the model's picture
const MARGIN = 3;
const PEN = 2;

function trace(context, strokes, width, place = (point) => point) {
  context.clearRect(0, 0, context.canvas.width, context.canvas.height);
  Object.assign(context, { lineWidth: width, lineCap: "round", lineJoin: "round" });
  for (const stroke of strokes) {
    const points = stroke.map(place);
    context.beginPath();
    context.moveTo(points[0][0] + 0.01, points[0][1]); // so that a tap leaves a dot
    for (const point of points) context.lineTo(...point);
    context.stroke();
  }
}

export class Pad {
  strokes = [];

  /** Calls `lifted` at the end of each stroke. */
  constructor(canvas, lifted) {
    this.context = canvas.getContext("2d");
    const extend = (event) => {
      if (!event.isPrimary || !canvas.hasPointerCapture(event.pointerId)) return;
      const scale = canvas.width / canvas.clientWidth;
      this.strokes.at(-1)?.push([event.offsetX * scale, event.offsetY * scale]);
      trace(this.context, this.strokes, 8);
    };
    canvas.onpointerdown = (event) => {
      if (!event.isPrimary || event.button) return;
      canvas.setPointerCapture(event.pointerId);
      this.strokes.push([]);
      extend(event);
    };
    canvas.onpointermove = extend;
    canvas.onlostpointercapture = lifted;
  }

  clear() {
    this.strokes = [];
    trace(this.context, [], 1);
  }

  /** SIDE x SIDE values from 0 to 1, with the drawing centred and scaled to fill them. */
  pixels() {
    const bounds = [0, 1].map((axis) => {
      const values = this.strokes.flat().map((point) => point[axis]);
      return [Math.min(...values), Math.max(...values)];
    });
    const scale = (SIDE - 2 * MARGIN) / Math.max(1, ...bounds.map(([low, high]) => high - low));
    const place = (point) =>
      bounds.map(([low, high], axis) => (point[axis] - (low + high) / 2) * scale + SIDE / 2);
    const context = new OffscreenCanvas(SIDE, SIDE).getContext("2d");
    trace(context, this.strokes, PEN, place);
    const { data } = context.getImageData(0, 0, SIDE, SIDE);
    return Float32Array.from({ length: SIDE * SIDE }, (_, i) => data[4 * i + 3] / 255);
  }
}
