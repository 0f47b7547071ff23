/** The server's state: loading, notices, and the request for a key. */
import { button, byId, count, element, iconButton, note, percent } from "./dom.js";

/** @type {Record<string, string>} */
const STAGES = {
	starting: "Starting the model",
	downloading: "Downloading the model",
	calibrating: "Calibrating int8 weights",
	checking: "Checking int8 against float",
	warming: "Warming up",
	failed: "The model did not load.",
	unreachable: "The server cannot be reached. Trying again",
};

/** @type {Set<string>} */
const shown = new Set();

/** A note at the top of the page that stays until dismissed. @param {string} text */
export function notify(text) {
	if (shown.has(text)) return;
	shown.add(text);
	const dismiss = () => {
		shown.delete(text);
		node.remove();
	};
	const node = note(text, iconButton("close", "Dismiss", dismiss));
	byId("notices").append(node);
	node.scrollIntoView({ block: "nearest" });
}

/** @param {Model | Loading} state */
export function showStatus(state) {
	if (state.notice) notify(state.notice);
	byId("loading").hidden = "model" in state;
	if ("model" in state) {
		if (state.warning) notify(state.warning);
		const way = state.modes.includes("diffusion") ? "" : " · writes from the left";
		byId("model").textContent = `${state.model}${way} · ${state.backend} · ${count(state.threads, "thread")}`;
		return;
	}
	const text = `${STAGES[state.stage] ?? STAGES.starting} ${state.error ?? ""}`.trim();
	if (byId("stage").textContent !== text) byId("stage").textContent = text;
	const bar = byId("progress");
	bar.hidden = state.stage === "failed";
	byId("loading").classList.toggle("failure", bar.hidden);
	const share = bar.hidden ? null : (state.progress ?? null);
	byId("percent").textContent = share === null ? "" : percent(share);
	if (share === null) bar.removeAttribute("value");
	else bar.setAttribute("value", String(share));
}

/** The key is kept in memory only. Its box never takes the focus: the visitor may be typing. @param {boolean} refused @returns {Promise<string>} */
export function askForKey(refused) {
	return new Promise((resolve) => {
		const input = element("input", { type: "password", ariaLabel: "API key", required: true });
		// A header carries nothing else.
		Object.assign(input, { pattern: "[ -~]+", title: "Printable ASCII characters" });
		const submit = () => {
			input.value = input.value.trim();
			if (!input.reportValidity()) return;
			byId("key").replaceChildren();
			byId("prompt").focus();
			resolve(input.value);
		};
		input.onkeyup = (event) => event.key === "Enter" && input.value && submit();
		const text = refused ? "That key was refused. Try another." : "This server needs an API key.";
		byId("key").replaceChildren(note(text, input, button("Use key", submit)));
	});
}
