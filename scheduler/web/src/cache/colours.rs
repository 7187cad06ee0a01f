//! Which users have a colour of their own. One keeps it for as long as they are among the busiest.

use fairq_common::view::User;

/// The style sheet has this many, since eyes can't tell more apart.
const COLOURS: usize = 10;
/// What a user holds counts as an hour of usage, so that a newcomer's work is coloured at once.
const HELD_SECONDS: f64 = 3600.0;

#[derive(Clone, Default)]
pub struct Colours([Option<String>; COLOURS]);

impl Colours {
    pub fn update(&mut self, users: &[User]) {
        let weight = |user: &User| (user.cpus > 0.0, user.usage + user.gpus.max(user.cpus / 16.0) * HELD_SECONDS);
        let mut busiest: Vec<&User> = users.iter().collect();
        busiest.sort_by(|a, b| weight(b).partial_cmp(&weight(a)).unwrap_or(std::cmp::Ordering::Equal));
        busiest.truncate(COLOURS);
        for slot in &mut self.0 {
            slot.take_if(|name| busiest.iter().all(|user| user.name != *name));
        }
        busiest.retain(|user| self.slot(&user.name).is_none());
        for (slot, user) in self.0.iter_mut().filter(|slot| slot.is_none()).zip(busiest) {
            *slot = Some(user.name.clone());
        }
    }

    pub fn slot(&self, user: &str) -> Option<usize> {
        self.0.iter().position(|name| name.as_deref() == Some(user))
    }

    /// The CSS class of a user's colour.
    pub fn class(&self, user: &str) -> &'static str {
        self.slot(user).map_or("ux", |slot| ["u0", "u1", "u2", "u3", "u4", "u5", "u6", "u7", "u8", "u9"][slot])
    }
}

#[test]
fn a_user_keeps_a_colour_while_others_come_and_go() {
    let users = |numbers: std::ops::Range<u32>| -> Vec<User> {
        numbers.map(|n| User { name: n.to_string(), usage: n.into(), ..User::default() }).collect()
    };
    let mut colours = Colours::default();
    colours.update(&users(0..10));
    let (kept, freed) = (colours.class("5"), colours.class("0"));
    colours.update(&users(0..11));
    assert_eq!(["5", "10", "0"].map(|name| colours.class(name)), [kept, freed, "ux"]);
}
