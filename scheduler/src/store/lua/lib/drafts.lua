-- A draft of a hash: fields are read once, changed in memory, and written back only by write().

local function open_draft(name, decode, encode)
  local values, changed, order = {}, {}, {}
  local draft = {}

  -- Gives false for a field that is missing or unreadable.
  function draft.get(field)
    if values[field] == nil then
      local stored = redis.call('HGET', key(name), field)
      local readable, value = pcall(decode, stored)
      values[field] = stored and readable and value or false
    end
    return values[field]
  end

  function draft.is_unreadable(field)
    return not changed[field] and not draft.get(field) and redis.call('HEXISTS', key(name), field) == 1
  end

  -- False deletes.
  function draft.set(field, value)
    if not changed[field] then
      changed[field] = true
      order[#order + 1] = field
    end
    values[field] = value
  end

  function draft.write()
    for _, field in ipairs(order) do
      if values[field] then
        redis.call('HSET', key(name), field, encode(values[field]))
      else
        redis.call('HDEL', key(name), field)
      end
    end
  end

  return draft
end

local function open_numbers(name)
  return open_draft(name, tonumber, function(number) return string.format('%d', number) end)
end

local function has_numbers(object, fields)
  for _, field in ipairs(fields) do
    if type(object[field]) ~= 'number' then
      return false
    end
  end
  return true
end

-- An object that `is_whole` refuses, or raises an error for, counts as unreadable.
local function open_objects(name, is_whole)
  local function decode(text)
    local value = cjson.decode(text)
    return is_whole(value) and value
  end
  return open_draft(name, decode, cjson.encode)
end
