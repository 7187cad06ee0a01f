// <task-log>: follows a task's output. It only ever sets textContent.
"use strict";
customElements.define("task-log", class extends HTMLElement {
  static KEPT_CHARACTERS = 200000;

  // Drops colours, keeps what a carriage return leaves of a progress bar, and shows other controls.
  static readable(text) {
    return text
      .replace(/\x1b\[[0-9;?]*[mKhl]/g, "")
      .split("\n")
      .map((line) => line.split("\r").findLast((part) => part) ?? "")
      .join("\n")
      .replace(/[\x00-\x08\x0b-\x1f]/g, (control) => String.fromCharCode(0x2400 + control.charCodeAt(0)))
      .replace(/[\x7f-\x9f\u2028-\u202e\u2066-\u2069]/g, (hidden) => `\\u{${hidden.charCodeAt(0).toString(16)}}`);
  }

  connectedCallback() {
    this.listeners = new AbortController();
    const options = { signal: this.listeners.signal };
    document.addEventListener("visibilitychange", () => this.follow(), options);
    addEventListener("pagehide", () => this.stop(), options);
    this.follow();
  }

  disconnectedCallback() {
    this.listeners.abort();
    this.stop();
  }

  stop() {
    clearTimeout(this.retry);
    this.events?.close();
  }

  follow() {
    this.stop();
    if (document.hidden || this.hasAttribute("data-ended")) return;
    // Each connection starts anew, from near the end.
    const [texts, notes] = [{ stdout: "", stderr: "" }, {}];
    this.events = new EventSource(this.dataset.source);
    this.events.onerror = () => {
      this.stop();
      this.retry = setTimeout(() => this.follow(), 2000);
    };
    this.events.onmessage = ({ data }) => {
      const event = JSON.parse(data);
      if (event === "end") {
        this.toggleAttribute("data-ended", true);
        return this.stop();
      }
      const { stream, text, skipped, note } = event;
      const [pane, most] = [this.querySelector(`[data-stream=${stream}]`), this.constructor.KEPT_CHARACTERS];
      notes[stream] = note;
      this.querySelector("p").textContent = notes.stdout ?? notes.stderr ?? "";
      if (!pane || !text) return;
      const all = (skipped ? "" : texts[stream]) + text;
      const isCut = skipped || all.length > most;
      texts[stream] = isCut ? `[earlier output is left out here]\n${all.slice(-most)}` : all;
      const isAtEnd = all === text || pane.scrollHeight - pane.scrollTop - pane.clientHeight < 30;
      const [shown, wanted] = [pane.textContent, this.constructor.readable(texts[stream])];
      // Appending keeps a selection.
      if (shown && wanted.startsWith(shown)) pane.lastChild.appendData(wanted.slice(shown.length));
      else pane.textContent = wanted;
      if (isAtEnd) pane.scrollTop = pane.scrollHeight;
    };
  }
});
