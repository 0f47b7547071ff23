/** Restore's slider, and the text as that much noise leaves it. The server says which tokens go first. */
import { exchange, model, server } from "../stream/server.js";
import { byId, element, percent } from "../ui/dom.js";

const TYPING_MS = 250;

const slider = () => /** @type {HTMLInputElement} */ (byId("noise"));
const box = () => /** @type {HTMLTextAreaElement} */ (byId("noised-text"));
const newSeed = () => Math.floor(Math.random() * 2 ** 31);

let seed = newSeed();
/** @type {{ text: string, seed: number, tokens: string[], order: number[] } | undefined} */ let known;
let timer = 0;

export const noise = () => slider().valueAsNumber / 100;

/** The seed of the masks on show. The next preview has others. */
export function takeSeed() {
	const taken = seed;
	seed = newSeed();
	clearTimeout(timer);
	byId("noise-preview").hidden = true;
	return taken;
}

function draw() {
	const preview = byId("noise-preview");
	preview.hidden = !known || known.text !== box().value.trim() || known.seed !== seed;
	if (!known || preview.hidden) return;
	const masked = new Set(known.order.slice(0, Math.max(1, Math.round(noise() * known.order.length))));
	const parts = known.tokens.flatMap((token, slot) => {
		if (!masked.has(slot)) return [token];
		const mask = element("span", "mask");
		Object.assign(mask.dataset, { room: token.trim(), guess: "" });
		return [token.slice(0, token.length - token.trimStart().length), mask];
	});
	preview.replaceChildren(...parts);
}

/** A text that the server refuses has no preview, and sending it tells why. */
export async function previewNoise() {
	const asked = { text: box().value.trim(), seed };
	if (model && asked.text && (known?.text !== asked.text || known.seed !== seed)) {
		const { signal } = new AbortController();
		for await (const reply of exchange(
			"api/noise",
			() => ({ ...asked, cache_salt: undefined }),
			signal,
			() => {},
		)) {
			if (reply.order) known = { ...asked, ...reply };
			break;
		}
	}
	draw();
}

export function startRestore() {
	/** @param {number} delay */
	const soon = (delay) => {
		byId("noise-share").textContent = percent(noise());
		draw();
		clearTimeout(timer);
		timer = setTimeout(previewNoise, delay);
	};
	slider().oninput = () => soon(0);
	box().addEventListener("input", () => soon(TYPING_MS));
	server.addEventListener("model", () => {
		known = undefined;
	});
	byId("noise-share").textContent = percent(noise());
}
