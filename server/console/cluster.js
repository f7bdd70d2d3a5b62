// The instances of the cluster, as this one sees them.

import { cluster as ask, explain } from "./api.js";
import { count } from "./charts.js";
import { Table, find } from "./tables.js";

/** @import { Cluster, Member } from "./api.js" */

/** @type {Table<Member>} */
const members = new Table(find("#member-list"), (row) => [row.id, row.address], [
  { title: "Instance", kind: "name", text: (row) => row.id },
  { title: "Role", text: (row) => [row.leader && "leader", row.self && "this one"].filter(Boolean).join(", ") || "–" },
  { title: "Address", kind: "name", text: (row) => row.address },
  { title: "Link", text: (row) => (row.linked ? "up" : "down"), isAlarming: (row) => !row.linked },
  { title: "Backend", text: (row) => (row.able ? "up" : "down"), isAlarming: (row) => !row.able },
  { title: "Groups", kind: "number", text: (row) => count(row.groups) },
  { title: "Version", text: (row) => row.version },
]);

/** @param {Cluster} cluster */
function summary({ meta, groups = 0, unownedGroups = 0, advice }) {
  if (!meta) return "";
  if (meta.status !== "UP") return `as last heard, since etcd is away: ${meta.error ?? "no answer yet"}`;
  const advised = advice ? `; ${count(advice.desired)} advised` : "";
  return `${count(groups)} groups, ${count(unownedGroups)} without an owner${advised}`;
}

/**
 * @param {Member[]} rows
 * @param {string} note
 * @param {string} whenEmpty
 */
function show(rows, note, whenEmpty) {
  find("#member-list small").textContent = note;
  members.show(rows, whenEmpty);
}

export const cluster = {
  refresh: () =>
    ask().then(
      (found) => show(found.members ?? [], summary(found), found.enabled ? "No instance is known yet." : "This broker is in no cluster."),
      (error) => show([], "", `Not available: ${explain(error)}.`),
    ),
  reset: () => show([], "", ""),
};
