-- Reads the last members of several ranges of an ordered set, as they stand at one moment. It is a
-- script because a full Redis 7.0 refuses every transaction, even one that only reads.
--
-- ARGV: the set's name, the most members of each range, and for each its first key and the key after it.
-- Outcome: the members of each range, last first.

local set, lists = key(ARGV[1]), {}
for at = 3, #ARGV, 2 do
  local from, to = '[' .. ARGV[at], '(' .. ARGV[at + 1]
  lists[#lists + 1] = redis.call('ZRANGE', set, to, from, 'BYLEX', 'REV', 'LIMIT', 0, ARGV[2])
end
return lists
