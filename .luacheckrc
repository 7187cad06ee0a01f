std = "lua51"
read_globals = { "redis", "cjson", "KEYS", "ARGV" }

-- The files of lib/ are joined in front of a script, so their top-level functions are its locals.
local shared = {
  "key", "whole", "holds_lease", "open_numbers", "open_objects", "has_numbers", "open_accounts", "open_ledger",
  "write_records", "queue_sweeps", "note_changes", "sweep", "append_events",
}
files["scheduler/src/store/lua"] = { read_globals = shared }
files["scheduler/src/store/lua/lib"] = { ignore = {} }
for _, name in ipairs(shared) do
  table.insert(files["scheduler/src/store/lua/lib"].ignore, "211/" .. name)
end
