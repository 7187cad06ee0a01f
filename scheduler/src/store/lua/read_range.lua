-- Reads members of an ordered set, up to a number of bytes. It changes nothing.
--
-- ARGV: the set's name, the first key, the key after the range, the most members, the most bytes,
-- and '' or the key down to which the one member before the first key is wanted too.
-- Outcome: 1 if the range goes on after them or else 0, and the members.

local set, from, to = key(ARGV[1]), '[' .. ARGV[2], '(' .. ARGV[3]
local most, budget, floor = tonumber(ARGV[4]), tonumber(ARGV[5]), ARGV[6]

local members = {}
if floor ~= '' then
  members = redis.call('ZRANGE', set, '(' .. ARGV[2], '[' .. floor, 'BYLEX', 'REV', 'LIMIT', 0, 1)
end

local count = 0
while true do
  -- A few at a time, since one member can be a megabyte.
  local some = redis.call('ZRANGE', set, from, to, 'BYLEX', 'LIMIT', 0, 16)
  for _, member in ipairs(some) do
    if count >= most or budget <= 0 then
      return { 1, members }
    end
    members[#members + 1] = member
    count, budget = count + 1, budget - #member
  end
  if #some < 16 then
    return { 0, members }
  end
  from = '(' .. some[#some]
end
