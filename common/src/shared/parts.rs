//! JSON in which each large shared value is written once, as a *part*, and named by its number
//! wherever it is used.
//!
//! The parts are a list beside the value that uses them. serde hands no context to a value, so the
//! list is in a thread-local for the length of one call. That way every shared field of every type
//! takes part, and the types keep their derived forms. Outside such a call, values are written plainly.

use std::any::{Any, TypeId};
use std::cell::RefCell;
use std::collections::HashMap;
use std::fmt;
use std::marker::PhantomData;
use std::rc::Rc;
use std::sync::Arc;
use std::thread::LocalKey;

use serde::de::value::{MapAccessDeserializer, SeqAccessDeserializer, StrDeserializer};
use serde::de::{self, DeserializeOwned, MapAccess, SeqAccess, Visitor};
use serde::{Deserializer, Serialize, Serializer};
use serde_json::value::RawValue;

thread_local! {
    static WRITER: RefCell<Option<Writer>> = const { RefCell::new(None) };
    static READER: RefCell<Option<Reader>> = const { RefCell::new(None) };
}

/// Whether a value of this many bytes is worth a part.
pub(super) fn is_large(weight: usize) -> bool {
    weight >= 64
}

/// Collects the parts of one message or record.
#[derive(Default)]
pub struct Writer {
    texts: Vec<Arc<str>>,
    by_text: HashMap<Arc<str>, usize>,
    /// Saves serialising a value again to find its text.
    by_address: HashMap<usize, usize>,
    bytes: usize,
}

impl Writer {
    /// Appends `value` to `out`, and keeps its parts. Parts are known by their addresses, so all that
    /// one writer is given must outlive it.
    pub fn write(&mut self, out: &mut Vec<u8>, value: &impl Serialize) {
        lend(&WRITER, self, || serde_json::to_writer(out, value)).expect("fairq's types have string keys");
    }

    pub fn count(&self) -> usize {
        self.texts.len()
    }

    /// The length of all the parts.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// The parts as JSON, by their numbers.
    pub fn finish(self) -> Vec<Arc<str>> {
        self.texts
    }

    fn add(&mut self, address: usize, text: Arc<str>) -> usize {
        let number = *self.by_text.entry(text).or_insert_with_key(|text| {
            self.bytes += text.len() + 1;
            self.texts.push(text.clone());
            self.texts.len() - 1
        });
        self.by_address.insert(address, number);
        number
    }
}

/// Appends `,"parts":[…]` to an object that is still open.
pub fn append(out: &mut Vec<u8>, parts: &[Arc<str>]) {
    out.extend_from_slice(br#","parts":["#);
    for (at, text) in parts.iter().enumerate() {
        out.extend((at > 0).then_some(b','));
        out.extend_from_slice(text.as_bytes());
    }
    out.push(b']');
}

/// The number of the part that holds `value`, if parts are being written and it is worth one.
pub(crate) fn number_of<T: Serialize + ?Sized>(value: &T, weight: usize) -> Option<usize> {
    if !is_large(weight) {
        return None;
    }
    let address = std::ptr::from_ref(value).addr();
    let known = WRITER.with_borrow(|writer| Some(writer.as_ref()?.by_address.get(&address).copied()))?;
    known.or_else(|| {
        // The value may hold parts itself, so the writer is not borrowed meanwhile.
        let text = serde_json::to_string(value).ok()?;
        WRITER.with_borrow_mut(|writer| Some(writer.as_mut()?.add(address, text.into())))
    })
}

pub(super) fn is_writing() -> bool {
    WRITER.with_borrow(Option::is_some)
}

/// Writes `value`, which is never a number, or the number of its part.
pub(crate) fn serialize<T: Serialize + ?Sized, S: Serializer>(
    value: &T,
    weight: usize,
    serializer: S,
) -> Result<S::Ok, S::Error> {
    match number_of(value, weight) {
        Some(number) => number.serialize(serializer),
        None => value.serialize(serializer),
    }
}

/// The parts of one message or record. Each is read once, however often it is used.
#[derive(Default)]
pub struct Reader {
    texts: Vec<Rc<RawValue>>,
    values: HashMap<(usize, TypeId), Box<dyn Any>>,
    depth: usize,
}

impl Reader {
    pub fn new(parts: Vec<Box<RawValue>>) -> Self {
        Self { texts: parts.into_iter().map(Rc::from).collect(), ..Self::default() }
    }

    pub fn read<T: DeserializeOwned>(&mut self, json: &RawValue) -> serde_json::Result<T> {
        lend(&READER, self, || serde_json::from_str(json.get()))
    }
}

/// The value of the part that has this number.
pub(crate) fn value_of<T: DeserializeOwned + Clone + 'static, E: de::Error>(number: usize) -> Result<T, E> {
    /// A part may use another, as a map uses its base. Damaged parts could do so in a circle.
    const DEPTH: usize = 4;
    let key = (number, TypeId::of::<T>());
    if let Some(known) = READER.with_borrow(|reader| reader.as_ref()?.values.get(&key)?.downcast_ref().cloned()) {
        return Ok(known);
    }
    let text = READER.with_borrow_mut(|reader| {
        let reader = reader.as_mut().filter(|reader| reader.depth < DEPTH)?;
        reader.texts.get(number).cloned().inspect(|_| reader.depth += 1)
    });
    let value: serde_json::Result<T> =
        serde_json::from_str(text.ok_or_else(|| E::custom(format_args!("there is no part {number}")))?.get());
    READER.with_borrow_mut(|reader| {
        if let Some(reader) = reader {
            reader.depth -= 1;
            reader.values.extend(value.as_ref().ok().map(|value| (key, Box::new(value.clone()) as Box<dyn Any>)));
        }
    });
    value.map_err(E::custom)
}

/// Reads a `T` from the number of a part, or from a `Plain` value.
pub(crate) fn deserialize<'de, Plain, T, D>(deserializer: D) -> Result<T, D::Error>
where
    Plain: DeserializeOwned,
    T: From<Plain> + DeserializeOwned + Clone + 'static,
    D: Deserializer<'de>,
{
    deserializer.deserialize_any(NumberOr::<Plain, T>(PhantomData))
}

struct NumberOr<Plain, T>(PhantomData<(Plain, T)>);

impl<'de, Plain, T> Visitor<'de> for NumberOr<Plain, T>
where
    Plain: DeserializeOwned,
    T: From<Plain> + DeserializeOwned + Clone + 'static,
{
    type Value = T;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a value, or the number of a part")
    }

    fn visit_u64<E: de::Error>(self, number: u64) -> Result<T, E> {
        value_of(number as usize)
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<T, E> {
        Plain::deserialize(StrDeserializer::new(text)).map(T::from)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, items: A) -> Result<T, A::Error> {
        Plain::deserialize(SeqAccessDeserializer::new(items)).map(T::from)
    }

    fn visit_map<A: MapAccess<'de>>(self, entries: A) -> Result<T, A::Error> {
        Plain::deserialize(MapAccessDeserializer::new(entries)).map(T::from)
    }
}

/// Moves `state` into `slot` while `work` runs. It moves back after a panic too.
fn lend<S: Default, T>(slot: &'static LocalKey<RefCell<Option<S>>>, state: &mut S, work: impl FnOnce() -> T) -> T {
    struct Loan<'a, S: Default + 'static> {
        slot: &'static LocalKey<RefCell<Option<S>>>,
        owner: &'a mut S,
        outer: Option<S>,
    }

    impl<S: Default> Drop for Loan<'_, S> {
        fn drop(&mut self) {
            *self.owner = self.slot.replace(self.outer.take()).unwrap_or_default();
        }
    }

    let outer = slot.replace(Some(std::mem::take(state)));
    let _loan = Loan { slot, owner: state, outer };
    work()
}
