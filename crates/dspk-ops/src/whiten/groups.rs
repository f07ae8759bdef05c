//! Groups of live channels that share one covariance, and so one selection of samples.

use std::collections::{BTreeMap, HashSet};

use serde::{Deserialize, Serialize};

use super::Neighbourhood;
use crate::{Channel, CovarianceAccumulator};

/// A group grows to this many channels, or to 1.5 times its first neighbourhood. Larger groups overlap
/// less, and smaller ones have more samples without a spike.
const MIN_GROUP_CAPACITY: usize = 48;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct ChannelGroup {
    /// In ascending order.
    pub members: Vec<usize>,
    /// The members whose rows of W come from this group's covariance, in ascending order. Each channel is a centre of
    /// one group.
    pub centres: Vec<usize>,
}

impl ChannelGroup {
    /// A group in which every member is a centre.
    pub fn from_members(members: Vec<usize>) -> Self {
        Self { centres: members.clone(), members }
    }
}

/// A group, and the moments that its rows of W are computed from.
pub(super) type GroupMoments<'a> = (&'a ChannelGroup, &'a CovarianceAccumulator);

/// Groups that each contain the neighbourhoods of their centres. `lists` are the neighbour lists of local whitening.
pub(super) fn create_groups(
    live: &[Channel], lists: Option<&[Vec<usize>]>, neighbourhood: &Neighbourhood,
) -> Vec<ChannelGroup> {
    let Some(lists) = lists else {
        let mut shanks = BTreeMap::<_, Vec<_>>::new();
        for (index, channel) in live.iter().enumerate() {
            shanks.entry((*neighbourhood == Neighbourhood::Shank).then_some(channel.shank)).or_default().push(index);
        }
        return shanks.into_values().map(ChannelGroup::from_members).collect();
    };
    let (mut groups, mut is_assigned) = (Vec::new(), vec![false; lists.len()]);
    for seed in 0..lists.len() {
        let capacity = MIN_GROUP_CAPACITY.max(3 * (lists[seed].len() + 1) / 2);
        let (mut members, mut member_set, mut centres) = (vec![seed], HashSet::from([seed]), Vec::new());
        let mut index = 0;
        while let Some(&candidate) = members.get(index) {
            index += 1;
            let count_new = || lists[candidate].iter().filter(|other| !member_set.contains(other)).count();
            if !is_assigned[candidate] && members.len() + count_new() <= capacity {
                is_assigned[candidate] = true;
                centres.push(candidate);
                members.extend(lists[candidate].iter().filter(|&&other| member_set.insert(other)));
            }
        }
        if !centres.is_empty() {
            members.sort_unstable();
            centres.sort_unstable();
            groups.push(ChannelGroup { members, centres });
        }
    }
    groups
}
