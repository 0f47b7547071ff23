/** The request for an API key, which is kept in memory only. */
import { button, byId, element, note } from "../ui/dom.js";

const REFUSED = "That key was refused. Try another.";

/** A key that is typed blindly must not become a prompt. But a visitor who has begun a text is left in it. */
export function focusKey() {
	const { activeElement: box } = document;
	const isTyping = box instanceof HTMLTextAreaElement && box.value && !box.closest(".sent");
	if (document.hasFocus() && !isTyping) byId("key").querySelector("input")?.focus();
}

/** Ends the request for a key, if there is one: the server needs none now. */
export let forgoKey = () => {};

/**
 * Its box stays, with the focus, until the server has taken a key.
 * @param {boolean} refused @param {(key: string) => Promise<number>} statusWith @returns {Promise<string>}
 */
export function askForKey(refused, statusWith) {
	return new Promise((resolve) => {
		const input = element("input", { type: "password", ariaLabel: "API key", required: true });
		// A header carries nothing else.
		Object.assign(input, { pattern: "[ -~]+", title: "Printable ASCII characters" });
		const submit = async () => {
			const key = input.value.trim();
			input.value = key;
			if (!input.reportValidity()) return;
			// Whatever is typed from now on replaces it.
			input.focus();
			input.select();
			const status = await statusWith(key).catch(() => undefined);
			if (!status || status === 401) {
				node.firstChild?.replaceWith(element("p", {}, status ? REFUSED : "The server cannot be reached. Try again."));
				return;
			}
			const hadFocus = node.contains(document.activeElement);
			node.remove();
			if (hadFocus) /** @type {HTMLElement} */ (document.querySelector("[data-for]:not([hidden]) textarea")).focus();
			resolve(key);
		};
		input.onkeyup = (event) => event.key === "Enter" && input.value && submit();
		const node = note(refused ? REFUSED : "This server needs an API key.", input, button("Use key", submit));
		byId("key").replaceChildren(node);
		forgoKey = () => {
			node.remove();
			resolve("");
		};
		focusKey();
	});
}
