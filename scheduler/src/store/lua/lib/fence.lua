-- Only the latest epoch may write, and only until its leader resigns.

local function holds_lease(epoch)
  local lease = redis.call('HMGET', key('leader'), 'epoch', 'holder')
  return tonumber(lease[1]) == tonumber(epoch) and lease[2] ~= false
end
