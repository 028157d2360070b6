// Starts the page, and shows the view that the address names: `#chat`, `#chat/ID` or `#status`.

/** @import {Status} from "./status.js" */
import { ApiError, askForKey, call } from "./api.js";
import * as chat from "./chat.js";
import { byId, fill, h, icon, messageOf, sleep } from "./dom.js";
import { applyTheme } from "./settings.js";
import * as sidebar from "./sidebar.js";
import { watch } from "./status.js";
import * as store from "./store.js";

function route() {
  const [view, id = ""] = location.hash.slice(1).split("/");
  const isStatus = view === "status";
  for (const [name, isShown] of Object.entries({ chat: !isStatus, status: isStatus })) {
    byId(name, HTMLElement).hidden = !isShown;
    byId(`to-${name}`, HTMLElement).ariaCurrent = isShown ? "page" : null;
  }
  chat.open(isStatus ? chat.current.id : id);
  byId("to-chat", HTMLAnchorElement).hash = chat.current.leaf === null ? "chat" : `chat/${chat.current.id}`;
  document.title = [isStatus ? "Status" : chat.current.title, "Dwell"].filter(Boolean).join(" · ");
  watch();
}

function navigate() {
  route();
  sidebar.select(chat.current.id);
  chat.focus();
}

function newChat() {
  location.hash = "chat";
  navigate();
}

/** Fills the model picker, once the server is ready and has its key. */
async function connect() {
  const banner = byId("banner", HTMLElement);
  for (;;) {
    try {
      /** @type {[{data: {id: string, task: string}[]}, Status]} */
      const [served, { models }] = await Promise.all([call("v1/models"), call("page/status")]);
      const data = served.data.filter(({ task }) => task === "generate");
      // A model that is loaded answers at once.
      const loaded = models.find(({ name }) => data.some(({ id }) => id === name))?.name;
      fill(byId("model", HTMLElement), ...data.map(({ id }) => new Option(id, id, false, id === loaded)));
      chat.showModel();
      banner.hidden = data.length > 0;
      return fill(banner, "The server has no models to chat with. Fetch one with `dwell pull`.");
    } catch (error) {
      const status = error instanceof ApiError ? error.status : 0;
      banner.hidden = false;
      if (status === 401) {
        const button = h("button", { type: "button", className: "outlined", onclick: askForKey }, "Enter the key");
        fill(banner, "The server needs an API key.", button);
        askForKey();
        // If that is cancelled, the button asks again, and so does a message that is sent.
        const dialog = byId("key-dialog", HTMLDialogElement);
        await new Promise((resolve) => dialog.addEventListener("close", () => dialog.returnValue && resolve(null)));
      } else {
        fill(banner, status === 503 ? "The model is loading…" : messageOf(error));
        await sleep(2000);
      }
    }
  }
}

applyTheme();
for (const element of document.querySelectorAll("[data-icon]"))
  element.prepend(icon(element.getAttribute("data-icon") ?? ""));
byId("new", HTMLElement).onclick = newChat;
document.addEventListener("keydown", (event) => {
  if (event.key.toLowerCase() !== "o" || !event.shiftKey || !(event.ctrlKey || event.metaKey)) return;
  event.preventDefault();
  newChat();
});
store.events.addEventListener("replace", (event) => {
  if (event instanceof CustomEvent && event.detail === chat.current.id) route();
});

await store.load();
window.onhashchange = navigate;
navigate();
// The user may have fetched a model while in another window.
for (;;) {
  await connect();
  chat.redraw();
  await new Promise((resolve) => window.addEventListener("focus", resolve, { once: true }));
}
