/** The ways to take a run off the page. */
/** @import { Run } from "./run.js" */
import { element, iconButton, note } from "./dom.js";
import { linkTo } from "./link.js";
import { ndjson } from "./saved-run.js";

/** @param {Run} run @param {HTMLElement} notes Where receipts go. */
export function sharingButtons(run, notes) {
	/** @param {string} text */
	function receipt(text) {
		const node = note(text);
		document.querySelector(".receipt")?.remove();
		node.classList.add("receipt");
		notes.prepend(node);
		return node;
	}

	/** An embedding page may withhold the clipboard; the text is then shown, selected. @param {string} what @param {string} text */
	async function copy(what, text) {
		try {
			await navigator.clipboard.writeText(text);
			const node = receipt(`${what} copied.`);
			setTimeout(() => node.remove(), 2500);
		} catch {
			const field = element("textarea", { value: text, readOnly: true, ariaLabel: what });
			receipt("Copy it from here:").append(field);
			field.select();
		}
	}

	/** @param {BlobPart} content @param {string} extension @param {string} type */
	function download(content, extension, type) {
		const href = URL.createObjectURL(new Blob([content], { type }));
		element("a", { href, download: `run-${run.first?.seed}.${extension}` }).click();
		setTimeout(() => URL.revokeObjectURL(href), 60_000);
	}

	async function exportGif() {
		const node = receipt("Making the GIF…");
		try {
			const { film } = await import("./export/film.js");
			download(await film(run), "gif", "image/gif");
			node.remove();
		} catch (error) {
			receipt(`The GIF could not be made: ${/** @type {Error} */ (error).message}`);
		}
	}

	const whole = () => ndjson([...run.frames, run.done ?? run.failure]);
	return [
		iconButton("copy", "Copy answer", () => copy("Answer", run.text)),
		iconButton("link", "Copy link", () => copy("Link", linkTo(run))),
		iconButton("download", "Download run", () => download(whole(), "ndjson", "application/x-ndjson")),
		iconButton("film", "Export GIF", exportGif),
	];
}
