use csi_proto::ListVolumesRequest;
use fake_plugin::Quirk;

use crate::harness::{MIB, Plugin};

/// Follows tokens for up to four pages, and draws them as `01|23|4`.
async fn pages(plugin: &Plugin, max_entries: i32) -> String {
    let (mut pages, mut starting_token) = (Vec::new(), String::new());
    while pages.is_empty() || (!starting_token.is_empty() && pages.len() < 4) {
        let request = ListVolumesRequest {
            max_entries,
            starting_token,
        };
        match plugin.controller().list_volumes(request).await {
            Ok(page) => {
                let page = page.into_inner();
                let ids = page
                    .entries
                    .into_iter()
                    .map(|it| it.volume.unwrap().volume_id);
                pages.push(ids.collect());
                starting_token = page.next_token;
            }
            Err(status) => {
                pages.push(format!("{:?}", status.code()));
                break;
            }
        }
    }
    pages.join("|")
}

#[tokio::test]
async fn listings_page_and_go_wrong_as_scripted() {
    let plugin = Plugin::start(&["--in-memory"]);
    plugin.control.seed("", 6, MIB).unwrap();
    plugin.control.remove("5").unwrap();
    for (quirks, max_entries, expected) in [
        (vec![], 0, "01234"),
        (vec![], 2, "01|23|4"),
        (vec![], -1, "InvalidArgument"),
        (vec![Quirk::PageSize(3)], 0, "012|34"),
        (vec![Quirk::PageSize(3), Quirk::NoToken], 0, "012"),
        (vec![Quirk::IgnoreMaxEntries], 2, "01234"),
        (vec![Quirk::RejectTokens], 2, "01|Aborted"),
        (vec![Quirk::LoopTokens], 3, "012|34|012|34"),
        (vec![Quirk::RepeatEntries], 3, "012012|3434"),
        (vec![Quirk::Omit("2".into())], 0, "0134"),
        (vec![Quirk::ListDeleted], 0, "012345"),
    ] {
        plugin
            .control
            .configure(|it| it.quirks.clone_from(&quirks))
            .unwrap();
        assert_eq!(pages(&plugin, max_entries).await, expected, "{quirks:?}");
    }
}
