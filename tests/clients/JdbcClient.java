import java.math.BigDecimal;
import java.sql.*;

/** Prints what the Postgres JDBC driver sees. Arguments: the URL and the password. */
public class JdbcClient {
    public static void main(String[] arguments) throws SQLException {
        try (Connection connection = DriverManager.getConnection(arguments[0], "lakefeed", arguments[1])) {
            DatabaseMetaData catalog = connection.getMetaData();
            print(catalog.getSchemas(null, "d%"), "TABLE_SCHEM");
            print(catalog.getTables(null, "dws", "%", new String[] {"TABLE"}), "TABLE_NAME");
            print(catalog.getColumns(null, "dws", "total", "%"), "COLUMN_NAME", "TYPE_NAME");
            print(catalog.getPrimaryKeys(null, "dws", "total"), "COLUMN_NAME");

            connection.setReadOnly(true);
            connection.setAutoCommit(false);
            PreparedStatement query = connection.prepareStatement(
                "select id, price, name from ods.items where id >= ? and price > ? and day > ? order by id");
            query.setFetchSize(1);
            query.setLong(1, 1);
            query.setBigDecimal(2, new BigDecimal("-100.5"));
            query.setDate(3, Date.valueOf("2020-01-01"));
            // From the fifth run on, the driver names the statement and asks for binary results.
            for (int run = 0; run < 6; run++) {
                query.executeQuery().close();
            }
            print(query.executeQuery(), "id", "price", "name");
            connection.commit();
        }
    }

    static void print(ResultSet rows, String... columns) throws SQLException {
        while (rows.next()) {
            StringBuilder line = new StringBuilder();
            for (String column : columns) {
                line.append(rows.getString(column)).append(' ');
            }
            System.out.println(line.toString().trim());
        }
    }
}
