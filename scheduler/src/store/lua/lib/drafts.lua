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

local function open_objects(name)
  local function decode(text)
    local value = cjson.decode(text)
    return type(value) == 'table' and value
  end
  return open_draft(name, decode, cjson.encode)
end
