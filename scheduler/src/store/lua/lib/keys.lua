-- Every script gets the namespace's prefix as KEYS[1].

local function key(name)
  return KEYS[1] .. name
end
