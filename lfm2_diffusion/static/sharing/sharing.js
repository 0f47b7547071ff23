/** The ways to take an answer off the page. */
/** @import { Run } from "../stream/run.js" */
import { element, iconButton, note } from "../ui/dom.js";
import { linkTo } from "./link.js";
import { savedRun } from "./saved-run.js";

/** @param {HTMLElement} notes @param {string} text */
function receipt(notes, text) {
	const node = note(text);
	document.querySelector(".receipt")?.remove();
	node.classList.add("receipt");
	notes.prepend(node);
	return node;
}

/**
 * An embedding page may withhold the clipboard; the text is then shown, selected.
 * @param {"Answer" | "Link"} what @param {() => string} content @param {HTMLElement} notes Where the receipt goes.
 */
export function copyButton(what, content, notes) {
	return iconButton(what === "Link" ? "link" : "copy", `Copy ${what.toLowerCase()}`, async () => {
		const value = content();
		try {
			await navigator.clipboard.writeText(value);
			const node = receipt(notes, `${what} copied.`);
			setTimeout(() => node.remove(), 2500);
		} catch {
			const field = element("textarea", { value, readOnly: true, ariaLabel: what });
			receipt(notes, "Copy it from here:").append(field);
			field.select();
		}
	});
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
		copyButton("Link", () => linkTo({ model: run.first?.model, edit: run.sharedOrigin, request: run.ask }), notes),
		iconButton("download", "Download run", () => download(savedRun(run), `${name}.ndjson`, "application/x-ndjson")),
		iconButton("film", "Export GIF", exportGif),
	];
}
