// Keeps the page up to date, and handles searches and actions. The server renders every view.
"use strict";

const UPDATE_MS = 2000, LOADING_MS = 300, TIMEOUT_MS = 8000, TYPING_MS = 200, TOAST_MS = 8000, FRAME_MS = 200;
const main = document.getElementById("main"), lost = document.getElementById("lost");
let timer, request, toastTimer;

async function update() {
  clearTimeout(timer);
  request?.abort();
  if (document.hidden) return;
  const own = (request = new AbortController()), timeout = setTimeout(() => own.abort(), TIMEOUT_MS);
  try {
    const response = await fetch(location.href, { headers: { "Bagflow-Update": "1" }, signal: own.signal });
    const page = new DOMParser().parseFromString(await response.text(), "text/html");
    // A name or `last` has led to a bag. The page stays with that one, even if a newer bag takes the name.
    if (response.redirected) history.replaceState(null, "", response.url);
    if (page.getElementById("main")) show(page);
    else if (response.status === 403) showLost("This address has expired.", "Open the one that bagflow web printed last.");
    else showLost("The page could not be updated.", "The terminal of bagflow web says why.");
  } catch {
    if (request !== own) return;
    showLost("bagflow web does not answer.", "See that it runs, and any SSH tunnel to it. The page keeps trying.");
  } finally {
    clearTimeout(timeout);
  }
  settle();
}

function show(page) {
  const focused = document.activeElement;
  document.title = page.title;
  morph(lost, page.getElementById("lost"));
  morph(main, page.getElementById("main"));
  if (document.activeElement !== focused && focused.isConnected) focused.focus({ preventScroll: true });
}

function showLost(headline, advice) {
  const fresh = lost.cloneNode(), line = fresh.appendChild(document.createElement("p"));
  line.appendChild(document.createElement("strong")).append(headline);
  line.append(" " + advice);
  morph(lost, fresh);
}

function settle(loadingMs = LOADING_MS) {
  const isLost = lost.childElementCount > 0;
  document.body.classList.toggle("is-lost", isLost);
  for (const button of document.querySelectorAll("[data-opens]")) button.disabled = isLost;
  updateIn(!isLost && main.querySelector(".loading") ? loadingMs : UPDATE_MS);
}

function updateIn(delayMs) {
  clearTimeout(timer);
  timer = setTimeout(update, delayMs);
}

function toast(message) {
  const element = document.getElementById("toast");
  element.textContent = message;
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => (element.textContent = ""), Math.max(TOAST_MS, 100 * message.length));
}

function search(form, delayMs) {
  const query = new URLSearchParams([...new FormData(form)].filter(([, value]) => value));
  history.replaceState(null, "", `?${query}`);
  request?.abort();
  request = null;
  updateIn(delayMs);
}

async function act(form) {
  const dialog = form.closest("dialog"), error = form.querySelector("[role=alert]");
  if (form.ariaBusy) return;
  form.ariaBusy = "true";
  error.textContent = "";
  try {
    const response = await fetch(form.action, { method: "POST", body: new URLSearchParams(new FormData(form)) });
    const { message, address } = response.status === 403 ? { message: await response.text() } : await response.json();
    if (!response.ok) {
      (dialog.open ? (text) => (error.textContent = text) : toast)(message);
    } else if (address) {
      sessionStorage.setItem("toast", message);
      location.replace(address);
    } else {
      dialog.close();
      toast(message);
      update();
    }
  } catch {
    error.textContent = "No answer came from bagflow web, so this may or may not have happened.";
  } finally {
    form.ariaBusy = null;
  }
}

// The dots advance five times a second. At the screen's own rate they would take CPU from tasks on this machine.
function moveStreams() {
  if (document.hidden || lost.childElementCount || matchMedia("(prefers-reduced-motion: reduce)").matches) return;
  for (const layer of document.querySelectorAll(".streams:has(path)")) {
    for (const animation of layer.getAnimations()) animation.currentTime = performance.now();
  }
}

document.addEventListener("click", (event) => {
  const link = event.target.closest("a[data-in-place][href]"), opener = event.target.closest("[data-opens]");
  if (link && !(event.ctrlKey || event.metaKey || event.shiftKey)) {
    event.preventDefault();
    history.pushState(null, "", link.href);
    update();
  } else if (opener) {
    const dialog = document.getElementById(opener.dataset.opens);
    dialog.querySelector("[role=alert]").textContent = "";
    dialog.showModal();
  } else if (event.target.closest("[data-closes]")) {
    event.target.closest("dialog").close();
  }
});
document.addEventListener("input", ({ target }) => target.type === "search" && search(target.form, TYPING_MS));
document.addEventListener("submit", (event) => {
  event.preventDefault();
  if (event.target.method === "post") act(event.target);
  else search(event.target, 0);
});
document.addEventListener("keydown", (event) => {
  const field = document.getElementById("q");
  if (event.key === "/" && field && !event.target.closest("input, dialog")) {
    event.preventDefault();
    field.select();
  }
});
document.addEventListener("visibilitychange", update);
addEventListener("popstate", () => {
  const field = document.getElementById("q");
  if (field) field.value = new URLSearchParams(location.search).get("q") ?? "";
  update();
});

if (sessionStorage.getItem("toast")) toast(sessionStorage.getItem("toast"));
sessionStorage.removeItem("toast");
setInterval(moveStreams, FRAME_MS);
settle(0);
