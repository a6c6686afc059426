// Keep and Undo, under a trial cell in JupyterLab or Notebook.

const UNDONE = "grad_doctor:undone";

// Without a report of ours, and the widget that follows it.
function without(outputs, isReport) {
  const isWidget = (output) => output.data?.["application/vnd.jupyter.widget-view+json"];
  const goes = (output) => output && htmlOf(output).startsWith('<div class="gd-static') && isReport(htmlOf(output));
  return outputs.filter((output, n) => !goes(output) && !(isWidget(output) && goes(outputs[n - 1])));
}

// What a cell printed and plotted. Its error and the diagnosis of that are history once the fix is kept.
function results(cell) {
  return without(cell.outputs(), () => true).filter((output) => output.output_type !== "error");
}

function noteOutput(text) {
  const note = element("div", {
    class: "gd-static gd-kept",
    style: "scroll-margin:120px;padding:3px 14px;border-left:3px solid #2a9d5c",
  });
  note.append(element("b", {}, "grad_doctor: "), text);
  return {
    output_type: "display_data",
    metadata: {},
    data: { "text/plain": `grad_doctor: ${text}`, "text/html": note.outerHTML },
  };
}

// Every check comes before the first change. The trials' outputs move to the cell that they mend.
function keepTrial(notebook, { outcome, token }) {
  const find = (id) => notebook.cells().find((cell) => cell.id === id);
  const tried = outcome.cells.map((ran) => ({ ran, cell: find(ran.cell_id) })).filter(({ cell }) => cell);
  if (tried.some(({ ran, cell }) => !sameText(cell.text(), ran.text))) {
    throw new Refusal("The trial cell has changed since it ran. Run it again, then keep it.");
  }
  const targets = outcome.edits.map((edit) => editableCell(notebook, edit));
  notebook.ask("keep").catch(() => {});
  targets.forEach((cell, n) => sameText(cell.text(), outcome.edits[n].after) || cell.setText(outcome.edits[n].after));

  const edited = outcome.edits.map((edit) => `[${edit.cell}]`);
  const text = edited.length
    ? `Kept: the fix is now in your cell${edited.length > 1 ? "s" : ""} ${edited.join(", ")}.`
    : "Kept.";
  const home = find(outcome.home);
  const stays = home ? tried.find(({ ran }) => ran.stays)?.ran.stays : "its output has nowhere to go";
  if (stays) return `${text} The trial cell stays, since ${stays}.`;

  const last = tried.at(-1).cell;
  const newest = without(last.outputs(), (html) => html.includes(token));
  const earlier = [home, ...tried.slice(0, -1).map(({ cell }) => cell)].flatMap(results);
  const outputs = outcome.ending === "found" ? [noteOutput(text), ...newest] : [...newest, noteOutput(text)];
  notebook.leaveFor(home.id, () => {
    home.setOutputs([...earlier, ...outputs], last.count);
    tried.forEach(({ cell }) => cell.remove());
  });
  return text;
}

// A cell with the user's own changes in it is theirs to delete.
function removeUndone(notebook, outcome, text) {
  const ran = outcome.cells.at(-1);
  const cell = notebook.cells().find(({ id }) => id === ran.cell_id);
  if (!cell || ran.adjusted || !sameText(cell.text(), ran.text)) return `${text} The cell stays, since you changed it.`;
  window.dispatchEvent(new CustomEvent(UNDONE, { detail: { trial: outcome.trial, text } }));
  notebook.leaveFor(notebook.cells()[notebook.ownIndex() - 1]?.id, () => cell.remove());
  return text;
}

// Returns what to do when the kernel restarts.
function addTrialButtons(bar, model, notebook) {
  const data = model.get("data");
  const { outcome } = data;
  const { add, say } = buttonRow(bar);
  let closed = false;
  const close = (text) => {
    closed = true;
    bar.querySelectorAll("button").forEach((button) => button.remove());
    return text;
  };

  const keep =
    outcome.edits &&
    add("Keep", "Write the fix into your own cells, and remove this one", async () => {
      // The button shows before its cell has ended, and a cell that is removed gets no more output.
      say("Waiting for the trial to end…");
      if (!(await notebook.outlasts(outcome.cells.map((ran) => ran.cell_id)))) throw new Refusal("Nothing was kept.");
      return close(keepTrial(notebook, data));
    });
  const undo = add("Undo", "Put the kernel back as it was before this cell, and remove it", async (button) => {
    say("Waiting for the kernel…");
    const answer = await notebook.ask("undo");
    if (answer.stale) throw new Refusal(staleUndo());
    if (answer.confirm) button.textContent = "Undo all the same";
    if (answer.refusal) throw new Refusal(answer.refusal + (answer.confirm ? " Nothing was undone yet." : ""));
    return close(removeUndone(notebook, outcome, answer.text));
  });
  if (outcome.no_undo) undo.remove();
  ({ ran: keep, failed: undo })[outcome.ending]?.classList.add("gd-primary");

  const follow = () => {
    const { undone, no_undo: why } = model.get("state");
    if (closed || !why) return;
    undo.remove();
    say(undone ? close("Undone.") : why);
    if (undone) add("Remove this cell", "", () => close(removeUndone(notebook, outcome, "Undone.")));
  };
  const staleUndo = () => {
    undo.disabled = true;
    return "Undo is stale: the kernel has restarted, and the snapshot is gone.";
  };
  model.on("change:state", follow);
  follow();
  return () => undo.isConnected && say(staleUndo(), true);
}
