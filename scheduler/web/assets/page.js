// Keeps the page current, and says when it isn't. Every page works without this.
"use strict";
{
  // The server sends an event every two seconds, or after six when the cluster doesn't answer.
  const SILENCE_MS = 15000;
  const EXCUSES = {
    lost: "Disconnected from the scheduler.",
    down: "The cluster doesn't answer.",
    login: "You are no longer logged in.",
  };
  const root = document.documentElement;
  const byId = (id) => document.getElementById(id);
  let events, watchdog, isFetching, tag = "new", shownAt = new Date();

  // This runs before the first paint. Storage may be forbidden.
  try { root.dataset.theme = localStorage.theme ?? ""; } catch {}

  function switchTheme() {
    const usual = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
    const wanted = (root.dataset.theme || usual) === "dark" ? "light" : "dark";
    root.dataset.theme = wanted === usual ? "" : wanted;
    try { localStorage.theme = root.dataset.theme; } catch {}
  }

  // Browsers allow six connections to a host, so a tab that isn't seen holds none.
  function connect() {
    events?.close();
    clearTimeout(watchdog);
    if (document.hidden || location.pathname === "/login" || document.querySelector(".login")) return;
    const expect = (ms) => {
      clearTimeout(watchdog);
      watchdog = setTimeout(() => { show("lost"); connect(); }, ms);
    };
    expect(SILENCE_MS);
    events = new EventSource("/live");
    events.onerror = () => { events.close(); expect(1500); };
    events.onmessage = ({ data }) => {
      expect(SILENCE_MS);
      show(data);
      if (data === "tick" && new Date() - shownAt > 500) refresh();
    };
  }

  function show(state) {
    const [pulse, offline, excuse] = [byId("pulse"), byId("offline"), EXCUSES[state]];
    const text = excuse ? `${excuse} This is how things stood at ${shownAt.toLocaleTimeString()}.` : "";
    if (offline.textContent !== text) offline.textContent = text;
    offline.hidden = !excuse;
    root.classList.toggle("stale", Boolean(excuse));
    pulse.hidden = !excuse && !byId("main").hasAttribute("data-live");
    pulse.className = `key ${excuse ? "failed" : "succeeded"}`;
    pulse.textContent = excuse ? "Offline" : "Live";
  }

  async function refresh() {
    if (isFetching || !byId("main").hasAttribute("data-live")) return;
    isFetching = true;
    try {
      const response = await fetch(location.href, { headers: { "fairq-refresh": tag } });
      if (response.status >= 500) return show("down");
      shownAt = new Date();
      if (response.status === 204) return;
      const fresh = new DOMParser().parseFromString(await response.text(), "text/html");
      tag = response.headers.get("etag");
      document.title = fresh.title;
      morph(byId("main"), fresh.getElementById("main"));
    } catch {
      show("lost");
    } finally {
      isFetching = false;
    }
  }

  // Changes only what differs, so that focus, selections and what is being typed stay.
  function morph(old, fresh) {
    if (old.isEqualNode(fresh) || old.hasAttribute?.("data-keep")) return;
    if (!old.tagName) return void (old.nodeValue = fresh.nodeValue);
    for (const name of old.getAttributeNames()) if (!fresh.hasAttribute(name)) old.removeAttribute(name);
    for (const { name, value } of fresh.attributes) if (old.getAttribute(name) !== value) old.setAttribute(name, value);
    // A form's `id` and `name` can be hidden by its fields.
    const key = (node) => `${node.nodeName}#${node.getAttribute?.("id") ?? ""}`;
    const [wanted, known] = [new Set([...fresh.childNodes].map(key)), new Set([...old.childNodes].map(key))];
    let place = old.firstChild;
    const drop = () => { const gone = place; place = place.nextSibling; gone.remove(); };
    for (const node of [...fresh.childNodes]) {
      while (place && !wanted.has(key(place))) drop();
      if (place && known.has(key(node)) && node.getAttribute?.("id")) while (place && key(place) !== key(node)) drop();
      if (place && key(place) === key(node)) {
        morph(place, node);
        place = place.nextSibling;
      } else {
        old.insertBefore(node, place);
      }
    }
    while (place) drop();
  }

  function moveInGrid(event) {
    const cell = event.target.closest(".grid a");
    if (!cell) return;
    const cells = [...cell.parentNode.children];
    const row = cells.filter((other) => other.offsetTop === cells[0].offsetTop).length;
    const step = { ArrowLeft: -1, ArrowRight: 1, ArrowUp: -row, ArrowDown: row }[event.key];
    if (!step) return;
    event.preventDefault();
    cells[cells.indexOf(cell) + step]?.focus();
  }

  addEventListener("keydown", (event) => {
    if (event.ctrlKey || event.metaKey || event.altKey) return;
    moveInGrid(event);
    const search = document.querySelector("input[type=search]");
    if (event.key === "/" && search && !event.target.matches("input, textarea")) {
      event.preventDefault();
      search.select();
    }
  });
  addEventListener("submit", (event) => {
    const question = event.submitter?.getAttribute("data-confirm") ?? event.target.getAttribute("data-confirm");
    // A second click must not submit a second job.
    const isRepeat = event.timeStamp - event.target.sentAt < 2000;
    if (isRepeat || (question && !confirm(question))) event.preventDefault();
    else event.target.sentAt = event.timeStamp;
  });
  addEventListener("change", ({ target }) => {
    if (target.id === "tick-all") for (const box of document.querySelectorAll("[data-own]")) box.checked = target.checked;
    if (target.matches(".axes select")) target.form.submit();
  });
  addEventListener("mouseover", ({ target }) => {
    if (target.dateTime) target.title = new Date(target.dateTime).toLocaleString();
  });
  addEventListener("DOMContentLoaded", () => byId("theme").addEventListener("click", switchTheme));
  addEventListener("pageshow", connect);
  addEventListener("pagehide", () => { events?.close(); clearTimeout(watchdog); });
  document.addEventListener("visibilitychange", connect);
}
