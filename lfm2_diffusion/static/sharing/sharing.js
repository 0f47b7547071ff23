/** The ways to take an answer off the page. */
/** @import { Run } from "../stream/run.js" */
import { button, count, element, iconButton, note, reveal } from "../ui/dom.js";
import { linkTo } from "./link.js";
import { savedRun } from "./saved-run.js";

/** @param {HTMLElement} notes @param {string} text */
function receipt(notes, text) {
	const node = note(text);
	document.querySelector(".receipt")?.remove();
	node.classList.add("receipt");
	notes.prepend(node);
	reveal(node);
	return node;
}

/**
 * An embedding page may withhold the clipboard; the text is then shown, selected.
 * @param {"Answer" | "Link"} what @param {string} value @param {HTMLElement} notes Where the receipt goes.
 */
async function copy(what, value, notes) {
	try {
		await navigator.clipboard.writeText(value);
		const node = receipt(notes, `${what} copied.`);
		setTimeout(() => node.remove(), 2500);
	} catch {
		const field = element("textarea", { value, readOnly: true, ariaLabel: what });
		receipt(notes, "Copy it from here:").append(field);
		field.select();
	}
}

/** @param {"Answer" | "Link"} what @param {() => string} content @param {HTMLElement} notes */
export const copyButton = (what, content, notes) =>
	iconButton(what === "Link" ? "link" : "copy", `Copy ${what.toLowerCase()}`, () => copy(what, content(), notes));

/** A visitor is asked before a link carries more than the turn that it is under. @param {Run} run @param {HTMLElement} notes */
function copyLink(run, notes) {
	const { ask, first, sharedOrigin: edit, done, revealedCount } = run;
	/** @param {Message[]} messages */
	const copyWith = (messages) => {
		const link = { model: first?.model, edit, until: done ? undefined : revealedCount, request: { ...ask, messages } };
		copy("Link", linkTo(link), notes);
	};
	if (ask.messages.length < 2) return copyWith(ask.messages);
	const earlier = count(ask.messages.length - 1, "earlier message");
	const all = button("Copy with them", () => copyWith(ask.messages));
	const last = button("Copy without them", () => copyWith(ask.messages.slice(-1)));
	receipt(notes, `This link would hold ${earlier}. Without them, the answer may differ.`).append(all, last);
	all.focus();
}

/** @param {BlobPart} content @param {string} name @param {string} type */
export function download(content, name, type) {
	const href = URL.createObjectURL(new Blob([content], { type }));
	element("a", { href, download: name }).click();
	setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

/** @param {Run} run @param {HTMLElement} notes */
export function runButtons(run, notes) {
	const name = `run-${run.first?.seed}`;

	async function exportGif() {
		const node = receipt(notes, "Making the GIF…");
		try {
			const { film } = await import("./export/film.js");
			download(await film(run), `${name}.gif`, "image/gif");
			node.remove();
		} catch (error) {
			receipt(notes, `The GIF could not be made: ${/** @type {Error} */ (error).message}`);
		}
	}

	return [
		copyButton("Answer", () => run.text, notes),
		iconButton("link", "Copy link", () => copyLink(run, notes)),
		iconButton("download", "Download run", () => download(savedRun(run), `${name}.ndjson`, "application/x-ndjson")),
		iconButton("film", "Export GIF", exportGif),
	];
}
