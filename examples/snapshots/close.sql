-- Closes the books on 1 March. Running it twice gives what running it once gives.
create table if not exists books.closed (day date, account varchar, amount decimal(18,2))
partitioned by (day);

insert overwrite books.closed partition (day = '2026-03-01')
select account, sum(amount) from ods.payments where day = '2026-03-01' group by account;

create table if not exists books.balances (account varchar, balance decimal(18,2));

merge into books.balances as old
using (select account, sum(amount) as balance from books.closed group by account) as new
on old.account = new.account
when matched then update set balance = new.balance
when not matched then insert values (new.account, new.balance);
