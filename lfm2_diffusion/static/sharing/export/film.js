/** Draws a run as an animated GIF. The page loads this folder only for an export. */
/** @import { Run } from "../../stream/run.js" */
import { SLOTS_AHEAD } from "../../canvas/canvas.js";
import { clamp, count, element, percent } from "../../ui/dom.js";
import { applyPalette, GIFEncoder, quantize } from "./gifenc.js";

const [WIDTH, MARGIN, LINE, MOST_LINES] = [720, 36, 38, 14];
const [HEAD, FOOT, BASELINE] = [84, 56, 25];
/** How far a letter may reach out of its slot. */
const OVERHANG = 0.5;
const MOST_FRAMES = 120;
const DELAY_MS = { first: 600, least: 60, most: 220, run: 6000, perStep: 25, last: 2500 };
const COLOURS = {
	paper: "#faf8f4",
	ink: "#1e1c19",
	soft: "#69645c",
	wash: "#e4e0d7",
	accent: "#414bcb",
	glow: "#dfe1fa",
};
const FONTS = { word: "23px Charter, Georgia, serif", prompt: "600 17px system-ui", small: "13px system-ui" };
const RULER = {
	position: "fixed",
	visibility: "hidden",
	width: `${WIDTH - 2 * MARGIN}px`,
	font: FONTS.word,
	lineHeight: `${LINE}px`,
	whiteSpace: "pre-wrap",
	overflowWrap: "anywhere",
};

/** @typedef {{ x: number, line: number, width: number, text: string | null, shown: string, rtl: boolean }} Place */

/** @param {Run} run */
export async function film(run) {
	const canvas = document.createElement("canvas");
	const pen = /** @type {CanvasRenderingContext2D} */ (canvas.getContext("2d", { willReadFrequently: true }));
	const places = layOut(run.latest.tokens.slice(0, run.length));
	const lines = Math.min((places.at(-1)?.line ?? 0) + 1, MOST_LINES);
	const [width, height] = [WIDTH, HEAD + lines * LINE + FOOT];
	Object.assign(canvas, { width, height });

	const shots = Math.min(run.frames.length, MOST_FRAMES);
	const usual = clamp(
		Math.max(DELAY_MS.run, DELAY_MS.perStep * run.frames.length) / shots,
		DELAY_MS.least,
		DELAY_MS.most,
	);
	const gif = GIFEncoder();
	let before = run.frames[0];
	for (let shot = 0; shot < shots; shot++) {
		const index = Math.round((shot * (run.frames.length - 1)) / (shots - 1 || 1));
		const frame = run.frames[index];
		const isLast = shot === shots - 1;
		const front = Math.max(frame.block?.[1] ?? 0, run.lastWords[index] + 1);
		// A long answer scrolls with the writing.
		const top = Math.max(0, (places.slice(0, front).at(-1)?.line ?? 0) - lines + 1);
		drawSurround(pen, run, frame, top);
		drawSlots(pen, places, front + SLOTS_AHEAD, frame, isLast ? frame : before, top, lines);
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

/**
 * Where each slot stands in the finished answer. The browser lays it out, as it knows each script's direction and breaks.
 * @param {(string | null)[]} tokens @returns {Place[]}
 */
function layOut(tokens) {
	const ruler = element("div");
	Object.assign(ruler.style, RULER);
	const newParagraph = () => ruler.appendChild(element("div", { dir: "auto" }, "\u200b"));
	let paragraph = newParagraph();
	/** @param {string} text */
	const add = (text) => {
		for (const [index, part] of text.split("\n").entries()) {
			if (index) paragraph = newParagraph();
			paragraph.append(part);
		}
	};
	const slots = tokens.map((text) => {
		const shown = (text ?? " mmm").replaceAll("\t", "    ");
		const [, space, word, rest] = shown.match(/^(\s*)(.*)([\s\S]*)$/) ?? [];
		add(space);
		const node = paragraph.appendChild(element("span", {}, word));
		node.style.whiteSpace = "pre";
		add(rest);
		return { node, text, shown: space.slice(space.lastIndexOf("\n") + 1) + word };
	});
	document.body.append(ruler);
	const corner = ruler.getBoundingClientRect();
	const places = slots.map(({ node, text, shown }) => {
		const { left, width, top, height } = node.getBoundingClientRect();
		const [x, line] = [MARGIN + left - corner.left, Math.floor((top + height / 2 - corner.top) / LINE)];
		return { x, line, width, text, shown, rtl: getComputedStyle(node).direction === "rtl" };
	});
	ruler.remove();
	return places;
}

/** @param {CanvasRenderingContext2D} pen @param {Run} run @param {Frame} frame @param {number} top Lines that have scrolled away. */
function drawSurround(pen, run, frame, top) {
	const { width, height } = pen.canvas;
	pen.fillStyle = COLOURS.paper;
	pen.fillRect(0, 0, width, height);
	Object.assign(pen, { font: FONTS.prompt, fillStyle: COLOURS.ink });
	const letters = [
		...(run.ask.noise ? `${percent(run.ask.noise)} noise` : (run.ask.messages.at(-1)?.content ?? ""))
			.slice(0, 200)
			.replace(/\s+/g, " "),
	];
	while (pen.measureText(letters.join("")).width > width - 2 * MARGIN) letters.splice(-2, 2, "…");
	const isRtl = element("p", { dir: "auto" }, letters.join("")).matches(":dir(rtl)");
	pen.direction = isRtl ? "rtl" : "ltr";
	pen.fillText(letters.join(""), isRtl ? width - MARGIN : MARGIN, 50);
	Object.assign(pen, { font: FONTS.small, fillStyle: COLOURS.soft, direction: "ltr" });
	if (top) pen.fillText(`… ${count(top, "line")} above`, MARGIN, HEAD - 6);
	const ending = frame === run.latest && (run.cutOff || !run.done) ? " · cut off" : "";
	const caption = `${run.first?.model} · step ${frame.step} of ${run.latest.step}${ending} · paced for the eye`;
	pen.fillText(caption, MARGIN, height - 22, width - 2 * MARGIN);
}

/**
 * The slots below `reached`, on so many lines from the line `top`.
 * @param {CanvasRenderingContext2D} pen @param {Place[]} places @param {number} reached
 * @param {Frame} frame @param {Frame} before @param {number} top @param {number} lines
 */
function drawSlots(pen, places, reached, { tokens, guesses }, before, top, lines) {
	for (let line = top; line < top + lines; line++) {
		const slots = [...places.keys()].filter((slot) => places[slot].line === line);
		const y = HEAD + (line - top) * LINE;
		/** By colour, the slots that hold their last token. */
		const settled = { [COLOURS.ink]: new Path2D(), [COLOURS.accent]: new Path2D() };
		for (const slot of slots.filter((slot) => places[slot].width && slot < reached)) {
			const [{ x, width, text }, token, guess] = [places[slot], tokens[slot], guesses?.[slot]];
			const isNew = token !== before.tokens[slot];
			pen.fillStyle = guess || isNew ? COLOURS.glow : COLOURS.wash;
			if (guess || isNew) pen.fillRect(x, y + 2, width - 1, LINE - 8);
			else if (token === null) pen.fillRect(x, y + 13, width - 1, 11);
			const colour = token === null || isNew ? COLOURS.accent : COLOURS.ink;
			if (token !== null && token.trim() === text?.trim()) {
				settled[colour].rect(x - OVERHANG, y, width + 2 * OVERHANG, LINE);
				continue;
			}
			const font = token === null ? `italic ${FONTS.word}` : FONTS.word;
			Object.assign(pen, { font, fillStyle: colour, globalAlpha: token === null ? 0.55 : 1 });
			pen.fillText((token ?? guess ?? "").trim(), x, y + BASELINE, width);
			pen.globalAlpha = 1;
		}
		const row = slots.map((slot) => places[slot]);
		for (const [colour, region] of Object.entries(settled)) drawLine(pen, row, y, colour, region);
	}
}

/**
 * A line is written whole and shown in part, so that its letters join and its brackets turn as in the finished answer.
 * @param {CanvasRenderingContext2D} pen @param {Place[]} row @param {number} y @param {string} colour @param {Path2D} region
 */
function drawLine(pen, row, y, colour, region) {
	const words = row.filter(({ width }) => width);
	if (!words.length) return;
	const text = row.map(({ shown }) => shown).join("");
	const { rtl } = words[0];
	pen.save();
	pen.clip(region);
	Object.assign(pen, { font: FONTS.word, fillStyle: colour, direction: rtl ? "rtl" : "ltr" });
	const starts = words.map(({ x, width }) => (rtl ? x + width : x));
	pen.fillText(text.trim(), (rtl ? Math.max : Math.min)(...starts), y + BASELINE);
	pen.restore();
}
