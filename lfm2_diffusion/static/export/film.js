/** Draws a run as an animated GIF. The page loads this folder only for an export. */
/** @import { Run } from "../run.js" */
import { applyPalette, GIFEncoder, quantize } from "./gifenc.js";

const [WIDTH, MARGIN, LINE, MOST_LINES] = [720, 36, 38, 14];
const [HEAD, FOOT] = [84, 56];
const MOST_FRAMES = 120;
const DELAY_MS = { first: 600, least: 60, most: 220, run: 6000, last: 2500 };
const COLOURS = {
	paper: "#faf8f4",
	ink: "#1e1c19",
	soft: "#69645c",
	wash: "#e4e0d7",
	accent: "#414bcb",
	glow: "#dfe1fa",
};
const FONTS = { word: "23px Charter, Georgia, serif", prompt: "600 17px system-ui", small: "13px system-ui" };

/** @typedef {{ x: number, line: number, width: number }} Place */

/** @param {Run} run */
export async function film(run) {
	const canvas = document.createElement("canvas");
	const pen = /** @type {CanvasRenderingContext2D} */ (canvas.getContext("2d", { willReadFrequently: true }));
	pen.font = FONTS.word;
	const places = layOut(pen, run.latest.tokens.slice(0, run.length));
	const lines = Math.min((places.at(-1)?.line ?? 0) + 1, MOST_LINES);
	const [width, height] = [WIDTH, HEAD + lines * LINE + FOOT];
	Object.assign(canvas, { width, height });

	const count = Math.min(run.frames.length, MOST_FRAMES);
	const usual = Math.min(Math.max(DELAY_MS.run / count, DELAY_MS.least), DELAY_MS.most);
	const gif = GIFEncoder();
	let before = run.frames[0];
	for (let shot = 0; shot < count; shot++) {
		const frame = run.frames[Math.round((shot * (run.frames.length - 1)) / (count - 1 || 1))];
		const isLast = shot === count - 1;
		drawSurround(pen, run, frame);
		drawSlots(pen, places, frame, isLast ? frame : before, lines);
		const { data } = pen.getImageData(0, 0, width, height);
		const palette = quantize(data, 64);
		const delay = isLast ? DELAY_MS.last : shot ? usual : DELAY_MS.first;
		gif.writeFrame(applyPalette(data, palette), width, height, { palette, delay });
		before = frame;
		await new Promise((resolve) => setTimeout(resolve));
	}
	gif.finish();
	return gif.bytes();
}

/** Where each slot stands in the finished answer. A word moves to the next line whole, if it fits on one. */
/** @param {CanvasRenderingContext2D} pen @param {(string | null)[]} tokens @returns {Place[]} */
function layOut(pen, tokens) {
	/** @param {string} text */ const widthOf = (text) => pen.measureText(text).width;
	const room = WIDTH - 2 * MARGIN;
	const texts = tokens.map((token) => token ?? " mmm");
	let [x, line] = [0, 0];
	return texts.map((text, slot) => {
		const [, space, word, rest] = text.match(/^(\s*)(.*)([\s\S]*)$/) ?? [];
		const breaks = space.split("\n");
		if (breaks.length > 1) [x, line] = [0, line + breaks.length - 1];
		x += widthOf(breaks[breaks.length - 1]);
		const whole = widthOf(`${word}${texts.slice(slot + 1, slot + 9).join("")}`.split(/\s/)[0]);
		if (x && x + (space && whole < room ? whole : widthOf(word)) > room) [x, line] = [0, line + 1];
		const place = { x: MARGIN + x, line, width: widthOf(word) };
		[x, line] = rest ? [0, line + rest.split("\n").length - 1] : [x + place.width, line];
		return place;
	});
}

/** @param {CanvasRenderingContext2D} pen @param {Run} run @param {Frame} frame */
function drawSurround(pen, run, frame) {
	const { width, height } = pen.canvas;
	pen.fillStyle = COLOURS.paper;
	pen.fillRect(0, 0, width, height);
	Object.assign(pen, { font: FONTS.prompt, fillStyle: COLOURS.ink });
	const letters = [...(run.ask.messages.at(-1)?.content ?? "").slice(0, 200).replace(/\s+/g, " ")];
	while (pen.measureText(letters.join("")).width > width - 2 * MARGIN) letters.splice(-2, 2, "…");
	pen.fillText(letters.join(""), MARGIN, 50);
	Object.assign(pen, { font: FONTS.small, fillStyle: COLOURS.soft });
	const caption = `${run.first?.model} · step ${frame.step} of ${run.latest.step} · paced for the eye`;
	pen.fillText(caption, MARGIN, height - 22, width - 2 * MARGIN);
}

/**
 * A long answer scrolls with its last word.
 * @param {CanvasRenderingContext2D} pen @param {Place[]} places @param {Frame} frame @param {Frame} before
 * @param {number} lines
 */
function drawSlots(pen, places, { tokens, guesses }, before, lines) {
	const newest =
		places.findLast((_, slot) => tokens[slot] && tokens[slot] !== before.tokens[slot]) ??
		places.findLast((_, slot) => tokens[slot]);
	const top = Math.max(0, (newest?.line ?? 0) - lines + 1);
	for (const [slot, { x, line, width }] of places.entries()) {
		if (line < top || line >= top + lines || !width) continue;
		const [token, guess, y] = [tokens[slot], guesses?.[slot], HEAD + (line - top) * LINE];
		const isNew = token !== before.tokens[slot];
		pen.fillStyle = guess || isNew ? COLOURS.glow : COLOURS.wash;
		if (guess || isNew) pen.fillRect(x, y + 2, width - 1, LINE - 8);
		else if (token === null) pen.fillRect(x, y + 13, width - 1, 11);
		pen.font = token === null ? `italic ${FONTS.word}` : FONTS.word;
		pen.fillStyle = token === null || isNew ? COLOURS.accent : COLOURS.ink;
		pen.globalAlpha = token === null ? 0.55 : 1;
		pen.fillText((token ?? guess ?? "").trim(), x, y + 25, width);
		pen.globalAlpha = 1;
	}
}
