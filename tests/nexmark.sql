-- The Nexmark queries in plain SQL. Query 12 groups by the time of processing, which SQL lacks.
-- Each starts with its name and the figure that its checksum adds up.

-- q00 price
select auction, bidder, price, date_time, extra from ods.bid;

-- q01 euros * 1000
select auction, bidder, 0.908 * price as euros, date_time, extra from ods.bid;

-- q02 price
select auction, price from ods.bid where auction % 123 = 0;

-- q03 id
select p.name, p.city, p.state, a.id
from ods.auction a join ods.person p on a.seller = p.id
where a.category = 10 and p.state in ('OR', 'ID', 'CA');

-- q04 floor(average)
select category, avg(final) as average
from (
    select a.id, a.category, max(b.price) as final
    from ods.auction a join ods.bid b on a.id = b.auction
    where b.date_time between a.date_time and a.expires
    group by a.id, a.category
) as closed
group by category;

-- q05 auction * bids
with counts as (
    select starts, auction, count(*) as bids
    from (
        select auction, unnest(hop(date_time, interval '2 seconds', interval '10 seconds')) as starts
        from ods.bid
    ) as windowed
    group by starts, auction
)
select starts, auction, bids from counts qualify rank() over (partition by starts order by bids desc) = 1;

-- q06 floor(average)
select seller, avg(price) over (
    partition by seller order by date_time rows between 9 preceding and current row
) as average
from (
    select a.seller, b.price, b.date_time
    from ods.auction a join ods.bid b on a.id = b.auction
    where b.date_time between a.date_time and a.expires
    qualify row_number() over (partition by a.id order by b.price desc, b.date_time) = 1
) as sold;

-- q07 price + bidder
select auction, price, bidder, date_time, extra from ods.bid
qualify rank() over (partition by tumble(date_time, interval '10 seconds') order by price desc) = 1;

-- q08 id
select p.id, p.name, p.starts
from (select distinct id, name, tumble(date_time, interval '10 seconds') as starts from ods.person) as p
join (select distinct seller, tumble(date_time, interval '10 seconds') as starts from ods.auction) as a
    on p.id = a.seller and p.starts = a.starts;

-- q09 price + bidder
select id, item_name, description, initial_bid, reserve, opened, expires, seller, category, bidder, price,
    date_time, extra
from (
    select a.id, a.item_name, a.description, a.initial_bid, a.reserve, a.date_time as opened, a.expires,
        a.seller, a.category, b.bidder, b.price, b.date_time, b.extra,
        row_number() over (partition by a.id order by b.price desc, b.date_time) as place
    from ods.auction a join ods.bid b on a.id = b.auction
    where b.date_time between a.date_time and a.expires
) as ranked
where place <= 1;

-- q10 price + char_length(dt) + char_length(hm)
select auction, bidder, price, date_time, extra,
    date_format(date_time, 'yyyy-MM-dd') as dt, date_format(date_time, 'HH:mm') as hm
from ods.bid;

-- q11 bids * bidder
select bidder, count(*) as bids, min(date_time) as starts, max(date_time) as ends
from (
    select bidder, date_time, sum(opens) over (partition by bidder order by date_time) as visit
    from (
        select bidder, date_time, case
            when date_time <= lag(date_time) over (partition by bidder order by date_time) + interval '10 seconds'
            then 0 else 1 end as opens
        from ods.bid
    ) as marked
) as numbered
group by bidder, visit;

-- q13 price + char_length(label)
select b.auction, b.bidder, b.price, b.date_time, s.label
from ods.bid b join ods.side s on b.auction % 10000 = s.id;

-- q14 letters + char_length(period_of_day)
select auction, bidder, 0.908 * price as euros, date_time, extra,
    case when extract(hour from date_time) between 8 and 18 then 'day'
        when extract(hour from date_time) not between 7 and 19 then 'night'
        else 'other' end as period_of_day,
    char_length(extra) - char_length(replace(extra, 'c', '')) as letters
from ods.bid
where 0.908 * price > 1000000 and 0.908 * price < 50000000;

-- q15 bids + low_bids + bidders + high_bidders + auctions + middle_auctions
select cast(date_time as date) as dt, {statistics} from ods.bid group by cast(date_time as date);

-- q16 bids + low_bids + bidders + high_bidders + auctions + middle_auctions
select channel, cast(date_time as date) as dt, max(date_format(date_time, 'HH:mm')) as latest, {statistics}
from ods.bid
group by channel, cast(date_time as date);

-- q17 bids + high_bids + lowest + highest + total
select auction, cast(date_time as date) as dt, count(*) as bids,
    count(*) filter (where price < 10000) as low_bids,
    count(*) filter (where price >= 10000 and price < 1000000) as middle_bids,
    count(*) filter (where price >= 1000000) as high_bids,
    min(price) as lowest, max(price) as highest, avg(price) as average, sum(price) as total
from ods.bid
group by auction, cast(date_time as date);

-- q18 price
select auction, bidder, price, channel, url, date_time, extra
from (
    select *, row_number() over (partition by bidder, auction order by date_time desc) as place from ods.bid
) as ranked
where place <= 1;

-- q19 price * place
select auction, bidder, price, channel, url, date_time, extra, place
from (
    select *, row_number() over (partition by auction order by price desc, date_time) as place from ods.bid
) as ranked
where place <= 10;

-- q20 price + seller
select b.auction, b.bidder, b.price, b.channel, b.url, b.date_time, b.extra,
    a.item_name, a.description, a.initial_bid, a.reserve, a.date_time as opened, a.expires, a.seller
from ods.bid b join ods.auction a on b.auction = a.id
where a.category = 10;

-- q21 price + char_length(channel_id)
select auction, bidder, price, channel,
    case lower(channel) when 'apple' then '0' when 'google' then '1' when 'facebook' then '2' when 'baidu' then '3'
        else regexp_replace(url, '^.*channel_id=', '') end as channel_id
from ods.bid
where url like '%channel_id=%' or lower(channel) in ('apple', 'google', 'facebook', 'baidu');

-- q22 char_length(dir1) + char_length(dir2) + char_length(dir3)
select auction, bidder, price, channel,
    split_part(url, '/', 4) as dir1, split_part(url, '/', 5) as dir2, split_part(url, '/', 6) as dir3
from ods.bid;
